/* Reading what people type: lists, sizes and times. */
#ifndef TOW_CORE_TEXT_H
#define TOW_CORE_TEXT_H

#include <towline/base.h>

#define TOW_WHITE_SPACE " \t\r\n\v\f"

enum { TOW_WORD_MAX = 128 };

/* Copies the next word of a list to `word`, and moves `*list` past it. False at the end. */
bool tow_next_word(const char **list, char *word, size_t capacity);

/* The same for "NAME=value;NAME=value". `*value` points into `setting`, or is NULL without a "=".
 */
bool tow_next_setting(const char **list, char *setting, size_t capacity, char **value);

/* Strips white space from both ends, in place. */
char *tow_trim(char *text);

/* Whether it is NULL, or nothing but white space. */
bool tow_blank(const char *text);

/* Whether it is `word`, in any case and with any white space around it. NULL is no word. */
bool tow_text_is(const char *text, const char *word);

bool tow_text_is_infinity(const char *text);

/* Reads "on", "yes", "true" or "1", and their opposites. */
bool tow_parse_switch(const char *text, bool *on);

/* Reads "10", "2.5 s", "300ms", "1e3" or "inf". */
bool tow_parse_seconds(const char *text, double *seconds);

#endif
