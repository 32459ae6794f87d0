/* A ring of records in shared memory, with one writer and one reader.
 *
 * A record starts on a cache line, with a stamp: its position and its length. The stamp is written
 * last, so a small message reaches the reader as a single line, and a writer that dies half-way
 * leaves nothing that shows. Old payload could pass for the next stamp; the writer checks for that
 * before it publishes the record in front.
 *
 * The reader tells how far it has come only now and then, since that costs a fence.
 * Nothing that is read from the ring is trusted. */
#ifndef TOW_LINK_SHM_RING_H
#define TOW_LINK_SHM_RING_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    TOW_RING_SIZE = 256 << 10,
    TOW_RING_LINE = 64,
    TOW_RING_STAMP = 8,
    TOW_RING_RECORD_MAX = (96 << 10) + 32,
    TOW_RING_REPORT_EVERY = 32 << 10,
};

/* The length of a record that only says: go on at the start. */
#define TOW_RING_WRAP UINT32_MAX

_Static_assert(2 * (TOW_RING_RECORD_MAX + TOW_RING_LINE) + TOW_RING_REPORT_EVERY < TOW_RING_SIZE,
               "a drained ring has room for the largest record, wherever it stands");

typedef struct tow_ring {
    alignas(128) _Atomic uint64_t consumed;
    alignas(128) char bytes[TOW_RING_SIZE];
} tow_ring;

/* One side's place in a ring. `consumed` is the last value that it wrote or read there. */
typedef struct tow_ring_end {
    tow_ring *ring;
    uint64_t position, consumed;
} tow_ring_end;

static inline _Atomic uint64_t *tow_ring_stamp_at(const tow_ring_end *end, uint64_t position)
{
    return (_Atomic uint64_t *)(void *)(end->ring->bytes + position % TOW_RING_SIZE);
}

/* Odd, so that fresh memory holds no mark. */
static inline uint32_t tow_ring_mark(uint64_t position)
{
    return (uint32_t)(position / TOW_RING_LINE * 2 + 1);
}

static inline size_t tow_ring_footprint(size_t length)
{
    return (TOW_RING_STAMP + length + TOW_RING_LINE - 1) & ~(size_t)(TOW_RING_LINE - 1);
}

static inline void tow_ring_publish(tow_ring_end *writer, uint32_t length, size_t footprint)
{
    uint64_t at = writer->position;
    writer->position += footprint;
    _Atomic uint64_t *next = tow_ring_stamp_at(writer, writer->position);
    if (atomic_load_explicit(next, memory_order_relaxed) >> 32 == tow_ring_mark(writer->position))
        atomic_store_explicit(next, 0, memory_order_relaxed);
    atomic_store_explicit(tow_ring_stamp_at(writer, at), (uint64_t)tow_ring_mark(at) << 32 | length,
                          memory_order_release);
}

static inline bool tow_ring_has_room(tow_ring_end *writer, size_t length)
{
    size_t needed = tow_ring_footprint(length);
    size_t to_end = TOW_RING_SIZE - writer->position % TOW_RING_SIZE;
    uint64_t until = writer->position + needed + (needed > to_end ? to_end : 0);
    if (until - writer->consumed > TOW_RING_SIZE)
        writer->consumed = atomic_load(&writer->ring->consumed);
    return until - writer->consumed <= TOW_RING_SIZE;
}

/* Where to write a record of `length` bytes, or NULL if there is no room. */
static inline char *tow_ring_reserve(tow_ring_end *writer, size_t length)
{
    if (!tow_ring_has_room(writer, length))
        return NULL;
    size_t to_end = TOW_RING_SIZE - writer->position % TOW_RING_SIZE;
    if (tow_ring_footprint(length) > to_end)
        tow_ring_publish(writer, TOW_RING_WRAP, to_end);
    return writer->ring->bytes + writer->position % TOW_RING_SIZE + TOW_RING_STAMP;
}

static inline void tow_ring_commit(tow_ring_end *writer, size_t length)
{
    tow_ring_publish(writer, (uint32_t)length, tow_ring_footprint(length));
}

/* A shorter record has few lines, and a longer one may be written past the cache (ring_copy.h). */
static inline bool tow_ring_suits_prefetch(size_t length)
{
    return length >= 256 && length < 2048;
}

/* Takes the lines of a next record of that length from the reader's core, so that the fence after
 * it need not wait for them. The reader keeps the first, which it polls. */
static inline void tow_ring_prefetch_next(const tow_ring_end *writer, size_t length)
{
    for (size_t at = TOW_RING_LINE; at <= tow_ring_footprint(length); at += TOW_RING_LINE) {
        const char *line = &writer->ring->bytes[(writer->position + at) % TOW_RING_SIZE];
#ifdef __x86_64__ /* There the builtin fetches for reading, unless built for newer processors. */
        __asm__("prefetchw %0" : : "m"(*line)); /* NOLINT(portability-no-assembler) */
#else
        __builtin_prefetch(line, 1);
#endif
    }
}

/* Has a record's lines travel while its frame is matched. */
static inline void tow_ring_prefetch(const char *record, size_t length)
{
    for (size_t at = TOW_RING_LINE; at < length; at += TOW_RING_LINE)
        __builtin_prefetch(record + at);
}

typedef enum tow_ring_found { TOW_RING_EMPTY, TOW_RING_RECORD, TOW_RING_DAMAGED } tow_ring_found;

static inline tow_ring_found tow_ring_peek(tow_ring_end *reader, const char **record,
                                           size_t *length)
{
    for (;;) {
        size_t offset = reader->position % TOW_RING_SIZE;
        uint64_t stamp = atomic_load(tow_ring_stamp_at(reader, reader->position));
        if (stamp >> 32 != tow_ring_mark(reader->position))
            return TOW_RING_EMPTY;
        *length = (uint32_t)stamp;
        *record = reader->ring->bytes + offset + TOW_RING_STAMP;
        if (*length != TOW_RING_WRAP || !offset)
            return *length <= TOW_RING_RECORD_MAX &&
                           offset + tow_ring_footprint(*length) <= TOW_RING_SIZE
                       ? TOW_RING_RECORD
                       : TOW_RING_DAMAGED;
        reader->position += TOW_RING_SIZE - offset;
    }
}

/* Returns whether the writer was told of the room. */
static inline bool tow_ring_consume(tow_ring_end *reader, size_t length)
{
    reader->position += tow_ring_footprint(length);
    if (reader->position - reader->consumed < TOW_RING_REPORT_EVERY)
        return false;
    reader->consumed = reader->position;
    atomic_store(&reader->ring->consumed, reader->consumed);
    return true;
}

#endif
