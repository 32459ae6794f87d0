#include "core/text.h"

#include "core/list.h"
#include "core/status.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool tow_blank(const char *text)
{
    return !text || !text[strspn(text, TOW_WHITE_SPACE)];
}

char *tow_trim(char *text)
{
    text += strspn(text, TOW_WHITE_SPACE);
    for (size_t end = strlen(text); end && isspace((unsigned char)text[end - 1]);)
        text[--end] = '\0';
    return text;
}

bool tow_text_is(const char *text, const char *word)
{
    if (!text)
        return false;
    text += strspn(text, TOW_WHITE_SPACE);
    return !strncasecmp(text, word, strlen(word)) && tow_blank(text + strlen(word));
}

bool tow_text_is_infinity(const char *text)
{
    return tow_text_is(text, "inf") || tow_text_is(text, "infinity");
}

bool tow_parse_switch(const char *text, bool *on)
{
    static const char *const words[] = {"off", "on", "no", "yes", "false", "true", "0", "1"};
    for (size_t i = 0; i < TOW_COUNT(words); i++) {
        if (tow_text_is(text, words[i])) {
            *on = i % 2;
            return true;
        }
    }
    return false;
}

static bool next_item(const char **list, const char *skipped, const char *ends, char *item,
                      size_t capacity)
{
    if (!*list)
        return false;
    *list += strspn(*list, skipped);
    size_t length = strcspn(*list, ends);
    tow_format(item, capacity, "%.*s", (int)TOW_MIN(length, capacity), *list);
    *list += length;
    return length > 0;
}

bool tow_next_word(const char **list, char *word, size_t capacity)
{
    return next_item(list, "," TOW_WHITE_SPACE, "," TOW_WHITE_SPACE, word, capacity);
}

bool tow_next_setting(const char **list, char *setting, size_t capacity, char **value)
{
    if (!next_item(list, ";" TOW_WHITE_SPACE, ";", setting, capacity))
        return false;
    *value = strchr(setting, '=');
    if (*value) {
        **value = '\0';
        *value = tow_trim(*value + 1);
    }
    for (char *letter = tow_trim(setting); *letter; letter++)
        *letter = (char)toupper((unsigned char)*letter);
    return true;
}

/* Applies an exponent such as "e3" or "E-2", if the text begins with one, and returns the rest. */
static const char *read_exponent(const char *text, long double *number)
{
    enum { EXPONENT_MAX = 400 }; /* Past the range of a double, and within that of a long one. */
    if (tolower((unsigned char)*text) != 'e' ||
        !isdigit((unsigned char)text[text[1] == '+' || text[1] == '-' ? 2 : 1]))
        return text;
    char *rest;
    long exponent = strtol(text + 1, &rest, 10);
    long double power = 1;
    for (long i = 0; i < EXPONENT_MAX && (i < exponent || -i > exponent); i++)
        power *= 10;
    *number = exponent < 0 ? *number / power : *number * power;
    return rest;
}

/* Reads digits with an optional fraction and exponent. Unlike strtod it ignores the locale. */
static const char *read_number(const char *text, long double *number)
{
    long double digits = 0, divisor = 1;
    bool seen = false, fraction = false;
    for (text += strspn(text, TOW_WHITE_SPACE);; text++) {
        if (isdigit((unsigned char)*text)) {
            digits = digits * 10 + (*text - '0');
            divisor *= fraction ? 10 : 1;
            seen = true;
        } else if (*text == '.' && !fraction) {
            fraction = true;
        } else if (*text != '_') {
            break;
        }
    }
    *number = digits / divisor;
    return seen ? read_exponent(text, number) : NULL;
}

/* 0 for a unit that is none. */
static long double size_of_unit(const char *unit)
{
    static const char letters[] = "kmgt";
    if (!*unit || !strcasecmp(unit, "b"))
        return 1;
    const char *letter = strchr(letters, tolower((unsigned char)*unit));
    bool binary = !unit[1] || !strcasecmp(unit + 1, "i") || !strcasecmp(unit + 1, "ib");
    if (!letter || (!binary && strcasecmp(unit + 1, "b") != 0))
        return 0;
    long double size = 1;
    for (const char *power = letters; power <= letter; power++)
        size *= binary ? 1024 : 1000;
    return size;
}

tow_status tow_parse_size(const char *text, uint64_t *size)
{
    char unit[TOW_WORD_MAX];
    long double number = 0, factor = 0;
    const char *rest = text ? read_number(text, &number) : NULL;
    if (rest && strlen(rest) < sizeof unit) {
        memcpy(unit, rest, strlen(rest) + 1);
        factor = size_of_unit(tow_trim(unit));
    }
    if (factor == 0 || !(number * factor < 0x1p63L))
        return tow_fail(TOW_INVALID, "\"%.80s\" is not a size: write it like 4096, 64KiB or 1.5GB",
                        text ? text : "");
    *size = (uint64_t)(number * factor + 0.5L);
    return TOW_OK;
}

bool tow_parse_seconds(const char *text, double *seconds)
{
    char unit[TOW_WORD_MAX] = "";
    long double number;
    if (tow_text_is_infinity(text)) {
        *seconds = INFINITY;
        return true;
    }
    const char *rest = read_number(text, &number);
    bool has_unit = tow_next_word(&rest, unit, sizeof unit);
    bool milli = !strcasecmp(unit, "ms");
    *seconds = (double)number / (milli ? 1000 : 1);
    return rest && tow_blank(rest) && (!has_unit || milli || !strcasecmp(unit, "s"));
}
