#include "node/json.h"

#include "core/op.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

tow_json_text tow_json_quote(const char *text)
{
    tow_json_text quoted;
    char *at = stpcpy(quoted.json, text && *text ? "\"" : "null");
    if (!text || !*text)
        return quoted;
    for (const char *last = quoted.json + sizeof quoted.json - sizeof "\\u0000\"";
         *text && at <= last; text++)
        if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\')
            at += snprintf(at, sizeof "\\u0000", "\\u%04x", (unsigned char)*text);
        else
            *at++ = *text;
    stpcpy(at, "\"");
    return quoted;
}

tow_json_text tow_json_tag(const tow_op *op)
{
    tow_json_text tag;
    stpcpy(tag.json, "null");
    if (op->mask)
        (void)snprintf(tag.json, sizeof tag.json, "%" PRIu64, op->tag);
    return tag;
}
