/* Intrusive circular lists. One type serves as head and as entry; a removed entry is empty. */
#ifndef TOW_CORE_LIST_H
#define TOW_CORE_LIST_H

#include <stdbool.h>
#include <stddef.h>

#define TOW_CONTAINER_OF(pointer, type, member)                                                    \
    ((type *)((char *)(pointer) - offsetof(type, member)))
#define TOW_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TOW_MAX(a, b) ((a) > (b) ? (a) : (b))
/* For the few functions that every small message passes: all that they call is inlined. */
#ifdef TOW_SANITIZED
#define TOW_HOT
#else
#define TOW_HOT __attribute__((hot, flatten))
#endif
#define TOW_NOINLINE __attribute__((noinline))
#define TOW_COUNT(array) (sizeof(array) / sizeof((array)[0]))

typedef struct tow_list {
    struct tow_list *next, *prev;
} tow_list;

/* The body may remove `entry`, and no other. */
#define TOW_LIST_EACH(entry, head)                                                                 \
    for (tow_list *entry = (head)->next, *entry##_next = entry->next; entry != (head);             \
         entry = entry##_next, entry##_next = entry->next)

static inline void tow_list_init(tow_list *list)
{
    list->next = list->prev = list;
}

static inline bool tow_list_empty(const tow_list *list)
{
    return list->next == list;
}

/* Puts `entry` before `place`; before a head is the end of its list. */
static inline void tow_list_append(tow_list *place, tow_list *entry)
{
    entry->next = place;
    entry->prev = place->prev;
    place->prev->next = entry;
    place->prev = entry;
}

static inline void tow_list_remove(tow_list *entry)
{
    entry->prev->next = entry->next;
    entry->next->prev = entry->prev;
    tow_list_init(entry);
}

static inline void tow_list_move(tow_list *place, tow_list *entry)
{
    tow_list_remove(entry);
    tow_list_append(place, entry);
}

/* Removes and returns the first entry, or NULL. */
static inline tow_list *tow_list_pop(tow_list *list)
{
    tow_list *entry = list->next;
    if (entry == list)
        return NULL;
    list->next = entry->next;
    entry->next->prev = list;
    tow_list_init(entry);
    return entry;
}

/* Moves every entry of `from` to `to`, which need not be initialised. */
static inline void tow_list_take(tow_list *to, tow_list *from)
{
    tow_list_init(to);
    if (tow_list_empty(from))
        return;
    *to = *from;
    to->next->prev = to->prev->next = to;
    tow_list_init(from);
}

#endif
