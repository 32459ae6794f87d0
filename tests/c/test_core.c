/* The core's containers, each against a plain model, and the reading of sizes. */
#include "core/engine.h"
#include "core/index.h"
#include "core/span.h"
#include "gpu/span.h"
#include "nodes.h"

TEST(an_index_finds_the_lowest_rank_of_each_key)
{
    enum { ENTRIES = 500, KEYS = 100 };
    static tow_keyed entries[ENTRIES];
    static bool present[ENTRIES];
    static const char scopes[2];
    tow_index index;
    tow_index_init(&index);
    for (int step = 0; step < 10000; step++) {
        /* An entry's number is its `seq`. */
        size_t rank = test_random(ENTRIES);
        if (present[rank])
            tow_index_remove(&index, &entries[rank]);
        else
            tow_index_add(&index, &entries[rank], scopes + test_random(2), test_random(KEYS) << 40,
                          rank);
        present[rank] = !present[rank];
        const tow_keyed *sought = &entries[rank], *lowest = NULL;
        for (size_t i = 0; i < ENTRIES && !lowest; i++)
            if (present[i] && entries[i].scope == sought->scope && entries[i].key == sought->key)
                lowest = &entries[i];
        CHECK(tow_index_find(&index, sought->scope, sought->key) == lowest);
    }
    CHECK(index.buckets != index.first_buckets);
    for (size_t i = 0; i < ENTRIES; i++)
        if (present[i])
            tow_index_remove(&index, &entries[i]);
    CHECK_EQUAL(index.keys, 0);
    tow_index_free(&index);
}

enum { TIMERS = 300 };

static tow_engine engine;
static tow_timer timers[TIMERS];
static uint64_t due_at[TIMERS], last_due; /* 0 for one that is stopped. */
static size_t running, fired;

static void stop_timer(size_t i)
{
    tow_timer_stop(&engine, &timers[i]);
    running -= due_at[i] != 0;
    due_at[i] = 0;
}

static void fire(tow_timer *timer)
{
    uint64_t due = due_at[timer - timers];
    CHECK(due && due >= last_due && due <= tow_now());
    last_due = due;
    fired++;
    stop_timer((size_t)(timer - timers));
    if (fired % 4 == 0)
        stop_timer(test_random(TIMERS));
}

TEST(timers_fire_once_in_order_and_never_early_or_after_a_stop)
{
    CHECK_OK(tow_engine_init(&engine, NULL));
    tow_engine_lock(&engine);
    for (int step = 0; step < 5 * TIMERS; step++) {
        size_t i = test_random(TIMERS);
        if (test_random(4) == 0) {
            stop_timer(i);
            continue;
        }
        uint64_t delay = test_random(20 * TOW_MS), earliest = tow_now() + delay;
        tow_timer_start(&engine, &timers[i], delay, fire);
        running += !due_at[i];
        due_at[i] = timers[i].due;
        CHECK(due_at[i] >= earliest && due_at[i] <= tow_now() + delay);
    }
    for (bool interrupted; running;)
        tow_engine_poll_events(&engine, -1, &interrupted);
    CHECK(fired > TIMERS / 2 && !engine.timers);
    CHECK(!tow_engine_poll_events(&engine, 0, NULL));
    tow_engine_unlock(&engine);
    tow_engine_free(&engine);
}

enum { MEMORY = 512, PARTS = 12 };

/* Lists the address of each byte too. */
static size_t cut_at_random(char *memory, tow_buffer *parts, char **places)
{
    size_t size = 0;
    for (size_t i = 0; i < PARTS; i++) {
        memory += test_random(2);
        parts[i] = tow_host_buffer(memory, test_random(4) ? test_random(MEMORY / PARTS) : 0);
        for (size_t j = 0; j < parts[i].size; j++)
            places[size++] = memory++;
    }
    return size;
}

TEST(a_span_reads_writes_and_slices_any_range_of_its_pieces)
{
    for (unsigned round = 0; round < 2000; round++) {
        char memory[MEMORY], expected[MEMORY], flat[MEMORY], *places[MEMORY];
        tow_buffer parts[PARTS];
        tow_span span;
        size_t total = cut_at_random(memory, parts, places);
        size_t offset = test_random(total + 1), size = test_random(total - offset + 1);
        CHECK_OK(tow_span_init(&span, parts, PARTS));
        CHECK_EQUAL(span.size, total);

        fill(memory, MEMORY, round);
        tow_span_read(&span, offset, flat, size);
        memcpy(expected, memory, MEMORY);
        for (size_t i = 0; i < size; i++) {
            CHECK(flat[i] == *places[offset + i]);
            expected[places[offset + i] - memory] = flat[i] = (char)~flat[i];
        }
        tow_span_write(&span, offset, flat, size);
        CHECK(!memcmp(memory, expected, MEMORY));

        struct iovec vectors[3];
        size_t covered = size, at = offset;
        size_t count = tow_span_slice(&span, offset, &covered, vectors, COUNT(vectors));
        for (size_t i = 0; i < count; i++)
            for (size_t j = 0; j < vectors[i].iov_len; j++, at++)
                CHECK(at < total && (char *)vectors[i].iov_base + j == places[at]);
        CHECK(at == offset + covered && (covered == size || count == COUNT(vectors)));
        tow_span_free(&span);
    }
}

TEST(a_span_from_the_wire_must_add_up)
{
    struct iovec vectors[] = {{(void *)100, 10}, {(void *)110, 5}, {(void *)200, SIZE_MAX}};
    tow_span span;
    CHECK_EQUAL(tow_span_from_wire(&span, vectors, 2 * sizeof *vectors, 15), TOW_OK);
    CHECK(!span.pieces && span.data == (char *)100 && span.size == 15);
    CHECK_EQUAL(tow_span_from_wire(&span, vectors, 2 * sizeof *vectors, 14), TOW_INVALID);
    CHECK_EQUAL(tow_span_from_wire(&span, vectors, 2 * sizeof *vectors, 16), TOW_INVALID);
    CHECK_EQUAL(tow_span_from_wire(&span, vectors, sizeof *vectors + 1, 10), TOW_INVALID);
    CHECK_EQUAL(tow_span_from_wire(&span, vectors, sizeof vectors, 14), TOW_INVALID);
}

TEST(sizes_are_read_as_people_write_them)
{
    static const struct {
        const char *text;
        uint64_t size;
    } good[] = {{"0", 0},
                {"4096", 4096},
                {" 8k\n", 8192},
                {"8kB", 8000},
                {"64MiB", 64 << 20},
                {"64 mi", 64 << 20},
                {"1.5 gb", 1500000000},
                {".5K", 512},
                {"1_000b", 1000},
                {"1e3", 1000},
                {"1.5E+3 kB\r", 1500000},
                {"25e-2k", 256},
                {"2T", UINT64_C(2) << 40}};
    static const char *const bad[] = {NULL,       "",
                                      "k",        "-1",
                                      "1e",       "1e+",
                                      "1e19",     "1e99999999999999999999",
                                      "inf",      "1.2.3",
                                      "8 kbit",   "1,5G",
                                      "8388608T", "99999999999999999999"};
    uint64_t size;
    for (size_t i = 0; i < COUNT(good); i++) {
        CHECK_OK(tow_parse_size(good[i].text, &size));
        CHECK_EQUAL(size, good[i].size);
    }
    for (size_t i = 0; i < COUNT(bad); i++) {
        size = 7;
        CHECK_FAILS(tow_parse_size(bad[i], &size), TOW_INVALID);
        CHECK_EQUAL(size, 7);
        CHECK_MENTIONS(tow_last_error(), "64KiB");
    }
}
