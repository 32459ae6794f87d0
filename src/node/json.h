/* Text for the JSON of inspections and traces. */
#ifndef TOW_NODE_JSON_H
#define TOW_NODE_JSON_H

#include "core/status.h"

typedef struct tow_json_text {
    char json[TOW_TEXT_MAX];
} tow_json_text;

/* `text` in quotes, cut short if need be. NULL and the empty text give null. */
tow_json_text tow_json_quote(const char *text);

/* The op's tag, or null if it has none. */
tow_json_text tow_json_tag(const tow_op *op);

#endif
