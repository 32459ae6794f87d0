#include "core/index.h"

#include <stdlib.h>

static size_t bucket_of(unsigned bits, const void *scope, uint64_t key)
{
    uint64_t mixed = (key ^ (uintptr_t)scope) * UINT64_C(0x9e3779b97f4a7c15);
    return (size_t)(((mixed ^ (mixed >> 32)) * UINT64_C(0xd6e8feb86659fd93)) >> (64 - bits));
}

static tow_keyed **locate(const tow_index *index, const void *scope, uint64_t key)
{
    tow_keyed **place = &index->buckets[bucket_of(index->bits, scope, key)];
    while (*place && ((*place)->key != key || (*place)->scope != scope))
        place = &(*place)->chain;
    return place;
}

/* Without memory the chains just grow longer. */
static void grow(tow_index *index)
{
    unsigned bits = index->bits + 2;
    tow_keyed **buckets = (tow_keyed **)calloc((size_t)1 << bits, sizeof *buckets);
    if (!buckets)
        return;
    for (size_t i = 0; i < (size_t)1 << index->bits; i++) {
        for (tow_keyed *entry; (entry = index->buckets[i]);) {
            tow_keyed **bucket = &buckets[bucket_of(bits, entry->scope, entry->key)];
            index->buckets[i] = entry->chain;
            entry->chain = *bucket;
            *bucket = entry;
        }
    }
    tow_index_free(index);
    index->buckets = buckets;
    index->bits = bits;
}

void tow_index_init(tow_index *index)
{
    *index = (tow_index){.buckets = index->first_buckets, .bits = 4};
}

void tow_index_free(tow_index *index)
{
    if (index->buckets != index->first_buckets)
        free((void *)index->buckets);
}

tow_keyed *tow_index_find(const tow_index *index, const void *scope, uint64_t key)
{
    return index->keys ? *locate(index, scope, key) : NULL;
}

void tow_index_add(tow_index *index, tow_keyed *entry, const void *scope, uint64_t key,
                   uint64_t seq)
{
    tow_keyed **place = locate(index, scope, key), *first = *place;
    *entry = (tow_keyed){.peers.seq = seq, .scope = scope, .key = key};
    if (!first) {
        tow_list_init(&entry->peers.link);
        *place = entry;
        if (++index->keys > (size_t)1 << index->bits)
            grow(index);
    } else if (seq < first->peers.seq) {
        tow_list_append(&first->peers.link, &entry->peers.link);
        entry->chain = first->chain;
        *place = entry;
    } else {
        tow_ordered_insert(&first->peers.link, &entry->peers, seq);
    }
}

void tow_index_remove(tow_index *index, tow_keyed *entry)
{
    tow_keyed **place = locate(index, entry->scope, entry->key);
    if (tow_list_empty(&entry->peers.link)) {
        *place = entry->chain;
        index->keys--;
        return;
    }
    if (*place == entry) {
        *place = TOW_CONTAINER_OF(entry->peers.link.next, tow_keyed, peers.link);
        (*place)->chain = entry->chain;
    }
    tow_list_remove(&entry->peers.link);
}
