/* The bootstrap: how ranks find each other in a store that may hold the keys of earlier runs.
 *
 * Rank 0 sets the key `call` to a new random number, which names this run. Every other rank reads
 * it, and sets its rank info under `<run>/<rank>`, so only ranks that are alive appear there. Rank
 * 0 collects the rank infos into `<run>/table`. Each rank info has a random number too, so a rank
 * that finds its own in a table knows that the table is of this run. Until then it keeps looking
 * for a new run. */
#include "collective/state.h"
#include "peer/conn_manager.h"
#include "store/store.h"

#include <stdio.h>

#define DEFAULT_TIMEOUT (TOW_GROUP_TIMEOUT * TOW_SECOND)
/* After a mismatch, rank 0 still collects rank infos for this long, so that their ranks hear of
 * it. */
#define GRACE TOW_SECOND

enum { VERSION = 1, NAME_MAX_BYTES = 256, LISTED_MAX = 8 };

/* The value of `call` is one header. A rank info is a header and an address of `extra` bytes. A
 * table is a header, an error text of `extra` bytes, and then the rank infos. */
typedef struct header {
    char magic[4];
    uint8_t version, result, shares_memory, unused;
    uint32_t size, extra;
    uint64_t nonce, process;
} header;

typedef struct bootstrap {
    tow_store *store;
    tow_group *group;
    const char *name;
    int rank, size;
    uint64_t timeout, deadline;
    header run, ours;
    char rank_info[sizeof(header) + TOW_ADDRESS_MAX];
} bootstrap;

static tow_status get(const bootstrap *boot, const char *key_suffix, uint64_t until,
                      tow_bytes *value)
{
    char key[TOW_KEY_MAX];
    uint64_t now = tow_now();
    (void)snprintf(key, sizeof key, "towline/group/%s/%s", boot->name, key_suffix);
    return tow_store_get(boot->store, key, until > now ? tow_to_seconds(until - now) : 0, value);
}

static tow_status set(const bootstrap *boot, const char *key_suffix, const void *data, size_t size)
{
    char key[TOW_KEY_MAX];
    (void)snprintf(key, sizeof key, "towline/group/%s/%s", boot->name, key_suffix);
    return tow_store_set(boot->store, key, (tow_bytes){(void *)data, size}, TOW_FOREVER);
}

typedef struct key_suffix {
    char text[32];
} key_suffix;

/* The last part of a rank's key. A rank of -1 gives that of the table. */
static key_suffix key_suffix_of(const bootstrap *boot, int rank)
{
    key_suffix made;
    int length =
        snprintf(made.text, sizeof made.text, "%016llx/table", (unsigned long long)boot->run.nonce);
    if (rank >= 0)
        (void)snprintf(made.text + length - strlen("table"), 12, "%d", rank);
    return made;
}

/* Reads the header at `*at`, and moves past it and its extra bytes. */
static bool read_header(tow_bytes bytes, size_t *at, header *found)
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

/* Writes an error text that names the ranks whose infos are missing. Returns whether any are. */
static bool list_absent(const bootstrap *boot, int first, char text[TOW_CAUSE_MAX])
{
    char ranks[128] = "";
    int count = 0;
    for (int rank = first; rank < boot->size && count <= LISTED_MAX; rank++) {
        tow_bytes rank_info;
        tow_status status = get(boot, key_suffix_of(boot, rank).text, 0, &rank_info);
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
               count ? ranks : "some rank", tow_to_seconds(boot->timeout));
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

/* Appends the rank infos that arrive in time to `rank_infos`. If one is missing or disagrees, it
 * writes the error to `table->result` and `text`. */
static tow_status collect(bootstrap *boot, tow_bytes *rank_infos, header *table,
                          char text[TOW_CAUSE_MAX])
{
    append(rank_infos, boot->rank_info, sizeof boot->ours + boot->ours.extra);
    for (int rank = 1; rank < boot->size; rank++) {
        tow_bytes rank_info;
        header theirs;
        size_t end = 0;
        tow_engine_lock(boot->group->engine);
        boot->group->awaited_joiner = rank;
        tow_engine_unlock(boot->group->engine);
        tow_status status = get(boot, key_suffix_of(boot, rank).text, boot->deadline, &rank_info);
        if (status == TOW_NOT_FOUND && !table->result) {
            table->result = TOW_TIMEOUT;
            list_absent(boot, rank, text);
        }
        if (status == TOW_NOT_FOUND)
            continue;
        if (status != TOW_OK)
            return status;
        bool sound = read_header(rank_info, &end, &theirs) && theirs.extra <= TOW_ADDRESS_MAX;
        append(rank_infos, rank_info.data, sound ? end : 0);
        free(rank_info.data);
        if ((sound && theirs.size == boot->ours.size) || table->result)
            continue;
        table->result = TOW_MISMATCH;
        boot->deadline = TOW_MIN(boot->deadline, tow_now() + GRACE);
        if (sound)
            explain_sizes(text, boot->ours.size, rank, theirs.size);
        else
            tow_format(text, TOW_CAUSE_MAX, "rank %d runs another version of towline", rank);
    }
    return TOW_OK;
}

static tow_status lead(bootstrap *boot, tow_bytes *table)
{
    char text[TOW_CAUSE_MAX] = "";
    header result = boot->run = boot->ours;
    boot->run.extra = 0;
    result.extra = sizeof text;
    table->size = sizeof result + sizeof text;
    table->data = malloc(table->size + (size_t)boot->size * sizeof boot->rank_info);
    tow_status status =
        table->data ? set(boot, "call", &boot->run, sizeof boot->run) : tow_fail_memory();
    if (status == TOW_OK)
        status = collect(boot, table, &result, text);
    if (status != TOW_OK)
        return status;
    memcpy(table->data, &result, sizeof result);
    memcpy((char *)table->data + sizeof result, text, sizeof text);
    return set(boot, key_suffix_of(boot, -1).text, table->data, table->size);
}

static bool lists_us(const bootstrap *boot, tow_bytes table)
{
    header found;
    for (size_t at = 0; read_header(table, &at, &found);)
        if (found.nonce == boot->ours.nonce)
            return true;
    return false;
}

/* Reads the key `call`. If that names a new run, sets this rank's info under it. */
static tow_status join_run(bootstrap *boot)
{
    tow_bytes bytes;
    header run;
    size_t at = 0;
    tow_status status = get(boot, "call", boot->deadline, &bytes);
    if (status != TOW_OK)
        return status;
    bool sound = read_header(bytes, &at, &run);
    free(bytes.data);
    if (!sound || run.nonce == boot->run.nonce)
        return sound ? TOW_OK : TOW_NOT_FOUND;
    boot->run = run;
    return set(boot, key_suffix_of(boot, boot->rank).text, boot->rank_info,
               sizeof boot->ours + boot->ours.extra);
}

static tow_status give_up(const bootstrap *boot, bool answered)
{
    char text[TOW_CAUSE_MAX];
    if (boot->run.nonce && !answered && boot->run.size == boot->ours.size &&
        list_absent(boot, 1, text))
        return tow_fail(TOW_TIMEOUT, "%s", text);
    char size[64] = "";
    if (boot->run.nonce && boot->run.size != boot->ours.size)
        tow_format(size, sizeof size, " (it last gave its size as %u, not %d)", boot->run.size,
                   boot->size);
    return tow_fail(TOW_TIMEOUT,
                    "rank 0 did not arrive within %g s, or did not take this process as rank %d%s. "
                    "Check that every rank has started, with the same store, name, size and "
                    "version of towline and a rank of its own, or allow more time",
                    tow_to_seconds(boot->timeout), boot->rank, size);
}

static tow_status follow(bootstrap *boot, tow_bytes *table)
{
    uint64_t pause = 0, timeout = 20 * TOW_MS;
    for (;; timeout = TOW_MIN(2 * timeout, TOW_SECOND)) {
        tow_status status = join_run(boot);
        bool called = status == TOW_OK;
        if (called)
            status = get(boot, key_suffix_of(boot, -1).text,
                         TOW_MIN(tow_now() + timeout, boot->deadline), table);
        bool answered = status == TOW_OK;
        if (answered ? lists_us(boot, *table) : status != TOW_NOT_FOUND)
            return status;
        if (answered)
            free(table->data);
        table->data = NULL;
        if (tow_now() >= boot->deadline)
            return give_up(boot, answered);
        status = answered || !called ? tow_store_pause(&pause, boot->deadline) : TOW_OK;
        if (status != TOW_OK)
            return status;
    }
}

static tow_status read_table(const bootstrap *boot, tow_bytes table,
                             tow_address_table *address_table)
{
    header found;
    size_t at = 0;
    bool sound = read_header(table, &at, &found) && found.result <= TOW_UNSUPPORTED;
    if (sound && found.result)
        return tow_fail((tow_status)found.result, "%.*s", (int)TOW_MIN(found.extra, TOW_CAUSE_MAX),
                        (char *)table.data + sizeof found);
    for (int rank = 0; sound && rank < boot->size; rank++) {
        tow_address address;
        const char *bytes = (char *)table.data + at + sizeof found;
        sound = read_header(table, &at, &found) &&
                tow_address_decode(bytes, found.extra, &address) == TOW_OK;
        if (sound)
            address_table->rank_infos[rank] = (tow_rank_info){
                found.nonce, found.process, address.host, found.shares_memory, bytes, found.extra};
    }
    if (sound && address_table->rank_infos[boot->rank].nonce == boot->ours.nonce)
        return TOW_OK;
    return tow_fail(TOW_MISMATCH, "its table in the store is damaged. Check that nothing else "
                                  "writes to keys that begin with towline/group/");
}

/* Gives the group its members and the address table, and waits until it has formed. */
static tow_status await_forming(const bootstrap *boot, tow_group *group,
                                tow_address_table *address_table)
{
    tow_engine_lock(group->engine);
    for (int rank = 0; rank < boot->size; rank++)
        group->members[rank].rank_info = &address_table->rank_infos[rank];
    tow_op *forming =
        tow_group_set_ranks(group, address_table, boot->rank, boot->size, boot->timeout);
    tow_engine_unlock(group->engine);
    tow_status status = forming ? tow_store_await(forming) : tow_fail_memory();
    if (forming) {
        tow_op_cancel(forming);
        tow_op_release(forming);
    }
    return status;
}

static tow_status run_bootstrap(bootstrap *boot, tow_group *group)
{
    tow_bytes table = {0};
    tow_address_table *address_table =
        calloc(1, sizeof *address_table + (size_t)boot->size * sizeof *address_table->rank_infos);
    tow_status status = !address_table ? tow_fail_memory()
                        : boot->rank   ? follow(boot, &table)
                                       : lead(boot, &table);
    if (status == TOW_OK)
        status = read_table(boot, table, address_table);
    if (status == TOW_OK) {
        address_table->bytes = table.data;
        return await_forming(boot, group, address_table);
    }
    free(table.data);
    free(address_table);
    if (status == TOW_TIMEOUT || status == TOW_MISMATCH)
        tow_set_error("the group \"%s\" cannot form: %s", boot->name, tow_last_error());
    return status;
}

static tow_status check(bootstrap *boot, const tow_group_options *options)
{
    if (options && options->size < sizeof *options)
        return tow_fail(TOW_INVALID, "the options have no size: start from TOW_GROUP_OPTIONS_INIT");
    if (boot->size < 1 || boot->size > TOW_RANKS_MAX)
        return tow_fail(TOW_INVALID, "a group has 1 to %d ranks, not %d", TOW_RANKS_MAX,
                        boot->size);
    if (boot->rank < 0 || boot->rank >= boot->size)
        return tow_fail(TOW_INVALID, "the rank is %d: give one from 0 to %d", boot->rank,
                        boot->size - 1);
    boot->name = options && options->name ? options->name : "default";
    if (!*boot->name || strlen(boot->name) > NAME_MAX_BYTES)
        return tow_fail(TOW_INVALID, "a group's name has 1 to %d bytes, not %zu", NAME_MAX_BYTES,
                        strlen(boot->name));
    double seconds = options ? options->timeout : 0;
    if (!(seconds >= 0))
        return tow_fail(TOW_INVALID, "the timeout is %g: give seconds, more than 0", seconds);
    boot->timeout = seconds > 0 ? tow_from_seconds(seconds) : DEFAULT_TIMEOUT;
    boot->deadline = tow_now() + boot->timeout;
    return TOW_OK;
}

static tow_status write_rank_info(bootstrap *boot, tow_conn_manager *cm)
{
    const void *address;
    size_t size;
    tow_status status = tow_cm_address(cm, &address, &size);
    if (status != TOW_OK)
        return status;
    boot->ours = (header){.magic = {'T', 'O', 'W', 'G'},
                          .version = VERSION,
                          .shares_memory = (cm->config->transports & TOW_USE_SHM) != 0,
                          .size = (uint32_t)boot->size,
                          .extra = (uint32_t)size,
                          .process = (uint64_t)getpid()};
    status = tow_random(&boot->ours.nonce, sizeof boot->ours.nonce);
    memcpy(boot->rank_info, &boot->ours, sizeof boot->ours);
    memcpy(boot->rank_info + sizeof boot->ours, address, size);
    return status;
}

tow_status tow_group_form(tow_mailbox *mailbox, tow_store *store, int rank, int size,
                          const tow_group_options *options, tow_group **group)
{
    bootstrap boot = {.store = store, .rank = rank, .size = size};
    tow_engine *engine = mailbox->engine;
    uint64_t began = tow_now();
    tow_status status = check(&boot, options);
    if (status == TOW_OK)
        status = write_rank_info(&boot, mailbox->cm);
    if (status != TOW_OK)
        return status;
    tow_engine_lock(engine);
    tow_group *made = boot.group = tow_group_new(mailbox, 0, boot.ours.nonce, size, boot.timeout);
    if (made)
        tow_format(made->name, sizeof made->name, "%s", boot.name);
    tow_engine_unlock(engine);
    status = made ? run_bootstrap(&boot, made) : tow_fail_memory();
    if (status == TOW_OK) {
        *group = made;
        return TOW_OK;
    }
    char cause[TOW_TEXT_MAX];
    tow_engine_lock(engine);
    status = tow_auth_blame(&mailbox->cm->auth, mailbox->cm->config, began, status);
    tow_format(cause, sizeof cause, "%s", tow_last_error());
    tow_engine_unlock(engine);
    tow_group_release(made);
    return tow_fail(status, "%s", cause);
}
