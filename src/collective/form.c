/* How ranks find each other in a store that may hold the keys of earlier runs.
 *
 * Rank 0 sets `call` to a new random number. Every other rank reads it, and sets its card under
 * `<call>/<rank>`; only ranks that are alive can have done so. Rank 0 collects the cards into
 * `<call>/table`. A card bears a random number too, so a rank that finds its own in a table knows
 * that the table is of this run. Until then it keeps looking for a new call. */
#include "collective/state.h"
#include "store/store.h"

#include <stdio.h>

#define DEFAULT_TIMEOUT (TOW_GROUP_TIMEOUT * TOW_SECOND)
/* How long rank 0 still collects cards, so that their ranks hear of a mismatch. */
#define GRACE TOW_SECOND

enum { VERSION = 1, NAME_MAX_BYTES = 256, LISTED_MAX = 8 };

/* A call is a head. A card is a head, and then an address of `extra` bytes. A table is a head, the
 * `extra` bytes of its verdict's text, and then cards. */
typedef struct head {
    char magic[4];
    uint8_t version, result, shares_memory, unused;
    uint32_t size, extra;
    uint64_t nonce, process;
} head;

typedef struct meeting {
    tow_store *store;
    const char *name;
    int rank, size;
    uint64_t timeout, deadline;
    head call, ours;
    char rank_info[sizeof(head) + TOW_ADDRESS_MAX];
} meeting;

static tow_status get(const meeting *m, const char *leaf, uint64_t until, tow_bytes *value)
{
    char key[TOW_KEY_MAX];
    uint64_t now = tow_now();
    (void)snprintf(key, sizeof key, "towline/group/%s/%s", m->name, leaf);
    return tow_store_get(m->store, key, until > now ? tow_to_seconds(until - now) : 0, value);
}

static tow_status set(const meeting *m, const char *leaf, const void *data, size_t size)
{
    char key[TOW_KEY_MAX];
    (void)snprintf(key, sizeof key, "towline/group/%s/%s", m->name, leaf);
    return tow_store_set(m->store, key, (tow_bytes){(void *)data, size}, TOW_FOREVER);
}

typedef struct leaf {
    char text[32];
} leaf;

/* A rank of -1 is the table. */
static leaf leaf_of(const meeting *m, int rank)
{
    leaf made;
    int length =
        snprintf(made.text, sizeof made.text, "%016llx/table", (unsigned long long)m->call.nonce);
    if (rank >= 0)
        (void)snprintf(made.text + length - strlen("table"), 12, "%d", rank);
    return made;
}

/* Reads the head at `*at`, and moves past it and its extra bytes. */
static bool read_head(tow_bytes bytes, size_t *at, head *found)
{
    if (bytes.size - *at < sizeof *found)
        return false;
    memcpy(found, (char *)bytes.data + *at, sizeof *found);
    if (memcmp(found->magic, "TOWG", 4) != 0 || found->version != VERSION ||
        found->extra > bytes.size - *at - sizeof *found)
        return false;
    *at += sizeof *found + found->extra;
    return true;
}

/* Names the ranks whose cards are missing. Returns whether there are any. */
static bool list_absent(const meeting *m, int first, char text[TOW_CAUSE_MAX])
{
    char ranks[128] = "";
    int count = 0;
    for (int rank = first; rank < m->size && count <= LISTED_MAX; rank++) {
        tow_bytes rank_info;
        tow_status status = get(m, leaf_of(m, rank).text, 0, &rank_info);
        size_t length = strlen(ranks);
        if (status == TOW_OK)
            free(rank_info.data);
        else if (status != TOW_NOT_FOUND)
            break;
        else if (++count > LISTED_MAX)
            tow_format(ranks + length, sizeof ranks - length, " and more");
        else
            tow_format(ranks + length, sizeof ranks - length, "%srank %d", length ? ", " : "",
                       rank);
    }
    tow_format(text, TOW_CAUSE_MAX,
               "%s did not arrive within %g s. Check that every rank has started, with the same "
               "store, name and size and a rank of its own, or allow more time",
               count ? ranks : "some rank", tow_to_seconds(m->timeout));
    return count;
}

static void explain_sizes(char text[TOW_CAUSE_MAX], uint32_t first_size, int rank, uint32_t size)
{
    tow_format(text, TOW_CAUSE_MAX,
               "rank 0 gives its size as %u, but rank %d as %u. Pass the same size on every rank",
               first_size, rank, size);
}

static void append(tow_bytes *table, const void *rank_info, size_t size)
{
    memcpy((char *)table->data + table->size, rank_info, size);
    table->size += size;
}

/* Adds the cards that come to `cards`, and writes the verdict to `table` and `text`. */
static tow_status collect(meeting *m, tow_bytes *rank_infos, head *table, char text[TOW_CAUSE_MAX])
{
    append(rank_infos, m->rank_info, sizeof m->ours + m->ours.extra);
    for (int rank = 1; rank < m->size; rank++) {
        tow_bytes rank_info;
        head theirs;
        size_t end = 0;
        tow_status status = get(m, leaf_of(m, rank).text, m->deadline, &rank_info);
        if (status == TOW_NOT_FOUND && !table->result) {
            table->result = TOW_TIMEOUT;
            list_absent(m, rank, text);
        }
        if (status == TOW_NOT_FOUND)
            continue;
        if (status != TOW_OK)
            return status;
        bool sound = read_head(rank_info, &end, &theirs) && theirs.extra <= TOW_ADDRESS_MAX;
        append(rank_infos, rank_info.data, sound ? end : 0);
        free(rank_info.data);
        if ((sound && theirs.size == m->ours.size) || table->result)
            continue;
        table->result = TOW_MISMATCH;
        m->deadline = TOW_MIN(m->deadline, tow_now() + GRACE);
        if (sound)
            explain_sizes(text, m->ours.size, rank, theirs.size);
        else
            tow_format(text, TOW_CAUSE_MAX, "rank %d runs another version of towline", rank);
    }
    return TOW_OK;
}

static tow_status lead(meeting *m, tow_bytes *table)
{
    char text[TOW_CAUSE_MAX] = "";
    head result = m->call = m->ours;
    m->call.extra = 0;
    result.extra = sizeof text;
    table->size = sizeof result + sizeof text;
    table->data = malloc(table->size + (size_t)m->size * sizeof m->rank_info);
    tow_status status = table->data ? set(m, "call", &m->call, sizeof m->call) : tow_fail_memory();
    if (status == TOW_OK)
        status = collect(m, table, &result, text);
    if (status != TOW_OK)
        return status;
    memcpy(table->data, &result, sizeof result);
    memcpy((char *)table->data + sizeof result, text, sizeof text);
    return set(m, leaf_of(m, -1).text, table->data, table->size);
}

static bool lists_us(const meeting *m, tow_bytes table)
{
    head found;
    for (size_t at = 0; read_head(table, &at, &found);)
        if (found.nonce == m->ours.nonce)
            return true;
    return false;
}

/* Answers the call, if it is new. */
static tow_status heed_call(meeting *m)
{
    tow_bytes bytes;
    head call;
    size_t at = 0;
    tow_status status = get(m, "call", m->deadline, &bytes);
    if (status != TOW_OK)
        return status;
    bool sound = read_head(bytes, &at, &call);
    free(bytes.data);
    if (!sound || call.nonce == m->call.nonce)
        return sound ? TOW_OK : TOW_NOT_FOUND;
    m->call = call;
    return set(m, leaf_of(m, m->rank).text, m->rank_info, sizeof m->ours + m->ours.extra);
}

static tow_status give_up(const meeting *m, bool answered)
{
    char text[TOW_CAUSE_MAX];
    if (m->call.nonce && !answered && m->call.size == m->ours.size && list_absent(m, 1, text))
        return tow_fail(TOW_TIMEOUT, "%s", text);
    char size[64] = "";
    if (m->call.nonce && m->call.size != m->ours.size)
        tow_format(size, sizeof size, " (it last gave its size as %u, not %d)", m->call.size,
                   m->size);
    return tow_fail(TOW_TIMEOUT,
                    "rank 0 did not arrive within %g s, or did not take this process as rank %d%s. "
                    "Check that every rank has started, with the same store, name, size and "
                    "version of towline and a rank of its own, or allow more time",
                    tow_to_seconds(m->timeout), m->rank, size);
}

static tow_status follow(meeting *m, tow_bytes *table)
{
    uint64_t pause = 0, timeout = 20 * TOW_MS;
    for (;; timeout = TOW_MIN(2 * timeout, TOW_SECOND)) {
        tow_status status = heed_call(m);
        bool called = status == TOW_OK;
        if (called)
            status = get(m, leaf_of(m, -1).text, TOW_MIN(tow_now() + timeout, m->deadline), table);
        bool answered = status == TOW_OK;
        if (answered ? lists_us(m, *table) : status != TOW_NOT_FOUND)
            return status;
        if (answered)
            free(table->data);
        table->data = NULL;
        if (tow_now() >= m->deadline)
            return give_up(m, answered);
        status = answered || !called ? tow_store_pause(&pause, m->deadline) : TOW_OK;
        if (status != TOW_OK)
            return status;
    }
}

static tow_status read_table(const meeting *m, tow_bytes table, tow_address_table *address_table)
{
    head found;
    size_t at = 0;
    bool sound = read_head(table, &at, &found) && found.result <= TOW_UNSUPPORTED;
    if (sound && found.result)
        return tow_fail((tow_status)found.result, "%.*s", (int)TOW_MIN(found.extra, TOW_CAUSE_MAX),
                        (char *)table.data + sizeof found);
    for (int rank = 0; sound && rank < m->size; rank++) {
        tow_address address;
        const char *bytes = (char *)table.data + at + sizeof found;
        sound = read_head(table, &at, &found) &&
                tow_address_decode(bytes, found.extra, &address) == TOW_OK;
        if (sound)
            address_table->rank_infos[rank] = (tow_rank_info){
                found.nonce, found.process, address.host, found.shares_memory, bytes, found.extra};
    }
    if (sound && address_table->rank_infos[m->rank].nonce == m->ours.nonce)
        return TOW_OK;
    return tow_fail(TOW_MISMATCH, "its table in the store is damaged. Check that nothing else "
                                  "writes to keys that begin with towline/group/");
}

/* Takes the book over. */
static tow_status take_local_ranks(const meeting *m, tow_group *group,
                                   tow_address_table *address_table)
{
    tow_engine_lock(group->engine);
    for (int rank = 0; rank < m->size; rank++)
        group->members[rank].rank_info = &address_table->rank_infos[rank];
    tow_op *forming = tow_group_set_ranks(group, address_table, m->rank, m->size, m->timeout);
    tow_engine_unlock(group->engine);
    tow_status status = forming ? tow_store_await(forming) : tow_fail_memory();
    if (forming) {
        tow_op_cancel(forming);
        tow_op_release(forming);
    }
    return status;
}

static tow_status meet(meeting *m, tow_group *group)
{
    tow_bytes table = {0};
    tow_address_table *address_table =
        calloc(1, sizeof *address_table + (size_t)m->size * sizeof *address_table->rank_infos);
    tow_status status = !address_table ? tow_fail_memory()
                        : m->rank      ? follow(m, &table)
                                       : lead(m, &table);
    if (status == TOW_OK)
        status = read_table(m, table, address_table);
    if (status == TOW_OK) {
        address_table->bytes = table.data;
        return take_local_ranks(m, group, address_table);
    }
    free(table.data);
    free(address_table);
    if (status == TOW_TIMEOUT || status == TOW_MISMATCH)
        tow_set_error("the group \"%s\" cannot form: %s", m->name, tow_last_error());
    return status;
}

static tow_status check(meeting *m, const tow_group_options *options)
{
    if (options && options->size < sizeof *options)
        return tow_fail(TOW_INVALID, "the options have no size: start from TOW_GROUP_OPTIONS_INIT");
    if (m->size < 1 || m->size > TOW_RANKS_MAX)
        return tow_fail(TOW_INVALID, "a group has 1 to %d ranks, not %d", TOW_RANKS_MAX, m->size);
    if (m->rank < 0 || m->rank >= m->size)
        return tow_fail(TOW_INVALID, "the rank is %d: give one from 0 to %d", m->rank, m->size - 1);
    m->name = options && options->name ? options->name : "default";
    if (!*m->name || strlen(m->name) > NAME_MAX_BYTES)
        return tow_fail(TOW_INVALID, "a group's name has 1 to %d bytes, not %zu", NAME_MAX_BYTES,
                        strlen(m->name));
    double seconds = options ? options->timeout : 0;
    if (!(seconds >= 0))
        return tow_fail(TOW_INVALID, "the timeout is %g: give seconds, more than 0", seconds);
    m->timeout = seconds > 0 ? tow_from_seconds(seconds) : DEFAULT_TIMEOUT;
    m->deadline = tow_now() + m->timeout;
    return TOW_OK;
}

static tow_status write_rank_info(meeting *m, tow_conn_manager *cm)
{
    const void *address;
    size_t size;
    tow_status status = tow_cm_address(cm, &address, &size);
    if (status != TOW_OK)
        return status;
    m->ours = (head){.magic = {'T', 'O', 'W', 'G'},
                     .version = VERSION,
                     .shares_memory = (cm->config->transports & TOW_USE_SHM) != 0,
                     .size = (uint32_t)m->size,
                     .extra = (uint32_t)size,
                     .process = (uint64_t)getpid()};
    status = tow_random(&m->ours.nonce, sizeof m->ours.nonce);
    memcpy(m->rank_info, &m->ours, sizeof m->ours);
    memcpy(m->rank_info + sizeof m->ours, address, size);
    return status;
}

tow_status tow_group_form(tow_mailbox *mailbox, tow_store *store, int rank, int size,
                          const tow_group_options *options, tow_group **group)
{
    meeting m = {.store = store, .rank = rank, .size = size};
    tow_engine *engine = mailbox->cm.engine;
    uint64_t began = tow_now();
    tow_status status = check(&m, options);
    if (status == TOW_OK)
        status = write_rank_info(&m, &mailbox->cm);
    if (status != TOW_OK)
        return status;
    tow_engine_lock(engine);
    tow_group *made = tow_group_new(mailbox, 0, m.ours.nonce, size, m.timeout);
    tow_engine_unlock(engine);
    status = made ? meet(&m, made) : tow_fail_memory();
    if (status == TOW_OK) {
        *group = made;
        return TOW_OK;
    }
    char cause[TOW_TEXT_MAX];
    tow_engine_lock(engine);
    status = tow_auth_blame(&mailbox->cm.auth, mailbox->cm.config, began, status);
    tow_format(cause, sizeof cause, "%s", tow_last_error());
    tow_engine_unlock(engine);
    tow_group_release(made);
    return tow_fail(status, "%s", cause);
}
