/* Queues in order of `seq`, and a hash table of such queues. Neither can fail to take an entry. */
#ifndef TOW_CORE_INDEX_H
#define TOW_CORE_INDEX_H

#include "core/list.h"

#include <stdint.h>

typedef struct tow_ordered {
    tow_list link;
    uint64_t seq;
} tow_ordered;

/* Keeps `queue` sorted. Quick at its end, and near its front. */
static inline void tow_ordered_insert(tow_list *queue, tow_ordered *entry, uint64_t seq)
{
    tow_list *place = queue;
    entry->seq = seq;
    if (!tow_list_empty(queue) && TOW_CONTAINER_OF(queue->prev, tow_ordered, link)->seq > seq)
        for (place = queue->next; TOW_CONTAINER_OF(place, tow_ordered, link)->seq < seq;)
            place = place->next;
    tow_list_append(place, &entry->link);
}

/* Entries with one key form a ring, and the one with the lowest `seq` is in the bucket. */
typedef struct tow_keyed {
    tow_ordered peers;
    struct tow_keyed *chain;
    const void *scope;
    uint64_t key;
} tow_keyed;

typedef struct tow_index {
    tow_keyed **buckets;
    unsigned bits;
    size_t keys;
    tow_keyed *first_buckets[16];
} tow_index;

/* FNV-1a. */
static inline uint64_t tow_hash(const char *bytes, size_t size)
{
    uint64_t sum = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < size; i++)
        sum = (sum ^ (unsigned char)bytes[i]) * UINT64_C(0x100000001b3);
    return sum;
}

void tow_index_init(tow_index *index);
void tow_index_free(tow_index *index);
void tow_index_add(tow_index *index, tow_keyed *entry, const void *scope, uint64_t key,
                   uint64_t seq);
void tow_index_remove(tow_index *index, tow_keyed *entry);

/* The entry with the lowest `seq` that has that scope and key, or NULL. */
tow_keyed *tow_index_find(const tow_index *index, const void *scope, uint64_t key);

#endif
