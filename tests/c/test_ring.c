#include "link/shm/ring.h"
#include "nodes.h"

#include <pthread.h>
#include <sched.h>

static tow_ring ring;
static tow_ring_end writer = {.ring = &ring}, reader = {.ring = &ring};

static bool put(size_t length, unsigned seed)
{
    if (!tow_ring_has_room(&writer, length))
        return false;
    fill(tow_ring_reserve(&writer, length), length, seed);
    tow_ring_commit(&writer, length);
    return true;
}

static tow_ring_found take(size_t expected, unsigned seed)
{
    const char *record;
    size_t length;
    tow_ring_found found = tow_ring_peek(&reader, &record, &length);
    if (found == TOW_RING_RECORD) {
        CHECK_EQUAL(length, expected);
        CHECK(has_pattern(record, length, seed));
        tow_ring_consume(&reader, length);
    }
    return found;
}

static size_t length_of(unsigned number)
{
    return number % 7 ? number % 200 : (size_t)number * 7919 % (TOW_RING_RECORD_MAX + 1);
}

TEST(a_full_ring_refuses_and_a_drained_one_takes_the_largest_record)
{
    for (unsigned round = 0, written = 0, read = 0; round < 30; round++) {
        uint64_t start = writer.position;
        while (put(length_of(written), written))
            written++;
        CHECK(writer.position - start > TOW_RING_SIZE / 2);
        for (; read < written; read++)
            CHECK_EQUAL(take(length_of(read), read), TOW_RING_RECORD);
        CHECK_EQUAL(take(0, 0), TOW_RING_EMPTY);
        CHECK(put(TOW_RING_RECORD_MAX, 0));
        CHECK_EQUAL(take(TOW_RING_RECORD_MAX, 0), TOW_RING_RECORD);
    }
}

enum { RECORDS = 5000 };

static void *write_all(void *unused)
{
    for (unsigned number = 0; number < RECORDS; number++)
        while (!put(length_of(number), number))
            sched_yield();
    return unused;
}

TEST(records_pass_whole_from_one_thread_to_another)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, write_all, NULL) == 0);
    for (unsigned number = 0; number < RECORDS; number++)
        while (take(length_of(number), number) == TOW_RING_EMPTY)
            sched_yield();
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK_EQUAL(reader.position, writer.position);
}

TEST(no_place_is_given_over_unread_records)
{
    while (put(TOW_RING_RECORD_MAX, 1))
        continue;
    CHECK(!tow_ring_reserve(&writer, TOW_RING_RECORD_MAX));
}

TEST(a_record_does_not_show_before_its_commit)
{
    fill(tow_ring_reserve(&writer, 100), 100, 1);
    CHECK_EQUAL(take(100, 1), TOW_RING_EMPTY);
    tow_ring_commit(&writer, 100);
    CHECK_EQUAL(take(100, 1), TOW_RING_RECORD);
}

static void stamp(uint64_t position, uint32_t length)
{
    *tow_ring_stamp_at(&writer, position) = (uint64_t)tow_ring_mark(position) << 32 | length;
}

TEST(old_payload_that_looks_like_a_stamp_is_no_record)
{
    stamp(TOW_RING_LINE, 8);
    CHECK(put(8, 1));
    CHECK_EQUAL(take(8, 1), TOW_RING_RECORD);
    CHECK_EQUAL(take(8, 1), TOW_RING_EMPTY);
}

TEST(a_length_that_no_writer_gives_is_damage)
{
    stamp(0, TOW_RING_RECORD_MAX + 1);
    CHECK_EQUAL(take(0, 0), TOW_RING_DAMAGED);
    stamp(0, TOW_RING_WRAP);
    CHECK_EQUAL(take(0, 0), TOW_RING_DAMAGED);
    reader.position = TOW_RING_SIZE - TOW_RING_LINE;
    stamp(reader.position, TOW_RING_LINE);
    CHECK_EQUAL(take(0, 0), TOW_RING_DAMAGED);
}
