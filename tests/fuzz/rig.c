#include "rig.h"

#include "bulk/state.h"
#include "core/io.h"
#include "message/state.h"

#include <errno.h>
#include <sched.h>

enum { SLOTS = 8, PEERS = 2, PARTS = 3, BUFFER_MAX = 1 << 17 };

typedef struct slot {
    tow_op *op;
    tow_buffer parts[PARTS];
} slot;

tow_node *rig_node;
static slot slots[SLOTS];
static tow_peer *peers[PEERS];
static size_t peer_count;
static bool puts_back;
static bool holds_io; /* I/O requests stay queued, as if another thread were running them. */

/* Only large messages are allocated so, and an input may claim any size. */
int __wrap_posix_memalign(void **block, size_t alignment, size_t size)
{
    (void)block, (void)alignment, (void)size;
    return ENOMEM;
}

static void free_node(tow_task *task)
{
    (void)task;
    tow_ucx_shut_down(&rig_node->cm.ucx);
    tow_protocols_free(&rig_node->cm);
    tow_engine_free(&rig_node->engine);
    free(rig_node);
    rig_node = NULL;
}

static void on_emptied(tow_conn_manager *cm)
{
    (void)cm;
}

void rig_start(input *in)
{
    rig_node = calloc(1, sizeof *rig_node);
    REQUIRE(rig_node);
    rig_node->config = (tow_config){.token_path = "",
                                    .transports = TOW_USE_SHM,
                                    .peer_timeout = 1000 * TOW_SECOND,
                                    .unexpected_limit = choose(in, 2) ? 64 << 10 : 256 << 20};
    REQUIRE(tow_engine_init(&rig_node->engine, free_node) == TOW_OK);
    rig_node->engine.io.thread_limit = 0;
    REQUIRE(tow_cm_init(&rig_node->cm, &rig_node->engine, &rig_node->config, on_emptied) == TOW_OK);
    tow_mailbox_init(&rig_node->mailbox, &rig_node->cm);
    tow_gpu_node_init(&rig_node->gpu, &rig_node->cm);
    tow_regions_init(&rig_node->regions, &rig_node->cm);
}

tow_peer *rig_add_peer(tow_link *link, bool called_us)
{
    tow_conn_manager *cm = &rig_node->cm;
    tow_peer *peer = calloc(1, cm->peer_size);
    REQUIRE(peer && peer_count < PEERS);
    tow_peer_begin(peer, cm, link,
                   &(tow_handshake_result){called_us, 1, TOW_NEVER, "", "", .listener = NULL});
    return peers[peer_count++] = tow_peer_ref(peer);
}

static const tow_list *attempts_of(const tow_link *link)
{
    return &((const tow_msg_peer *)link->user)->bulk.attempts;
}

static tow_transfer *transfer_at(const tow_list *entry)
{
    return &TOW_CONTAINER_OF(entry, tow_bulk_attempt, link)->transfer;
}

tow_transfer *rig_inbound(const tow_link *link)
{
    TOW_LIST_EACH (entry, attempts_of(link))
        if (transfer_at(entry)->indexed)
            return transfer_at(entry);
    return NULL;
}

bool rig_stop(tow_link *link, tow_transfer *transfer, bool clings)
{
    REQUIRE(!link->closing && !transfer->stopped);
    transfer->requests = clings && (transfer->started || !transfer->indexed);
    return tow_link_stop(link, transfer);
}

static tow_transfer *first_kept(const tow_link *link)
{
    TOW_LIST_EACH (entry, attempts_of(link))
        if (transfer_at(entry)->requests && !transfer_at(entry)->on_gpu_path)
            return transfer_at(entry);
    return NULL;
}

void rig_let_go(tow_link *link)
{
    while (tow_link_usable(link) && first_kept(link)) {
        tow_transfer *transfer = first_kept(link);
        transfer->requests = 0;
        tow_link_release_if_stopped(link, transfer);
    }
}

void rig_touch_transfers(const tow_link *link)
{
    TOW_LIST_EACH (entry, attempts_of(link))
        tow_span_read(&transfer_at(entry)->span, transfer_at(entry)->size - 1, &(char){0}, 1);
}

static void free_buffers(slot *one)
{
    for (size_t i = 0; i < PARTS; i++)
        free(one->parts[i].data);
    memset(one->parts, 0, sizeof one->parts);
}

static void reap(bool put_back)
{
    for (slot *one = slots; one < slots + SLOTS; one++) {
        if (!one->op || tow_op_status(one->op) == TOW_PENDING)
            continue;
        REQUIRE(!*tow_op_error(one->op) == (tow_op_status(one->op) == TOW_OK));
        if (put_back)
            tow_op_put_back(one->op);
        free_buffers(one);
        tow_op_release(one->op);
        one->op = NULL;
    }
}

void rig_drive(void)
{
    tow_engine *engine = &rig_node->engine;
    bool busy = true;
    for (int turn = 0; busy && turn < 16; turn++) {
        tow_engine_lock(engine);
        busy = tow_engine_poll_events(engine, 0, NULL);
        busy |= tow_engine_poll(engine) & TOW_WORKED;
        if (tow_io_queued(engine) && !holds_io) {
            tow_io_run_next(engine);
            busy = true;
        }
        busy |= !tow_engine_arm(engine);
        tow_engine_unlock(engine);
        reap(puts_back);
    }
}

static size_t take_buffer(input *in, slot *one)
{
    size_t count = 1 + choose(in, PARTS);
    for (size_t i = 0; i < count; i++) {
        /* Three parts of the largest size pass TOW_IO_INLINE_MAX and a first TCP chunk. */
        size_t size = take_number(in) % BUFFER_MAX;
        one->parts[i] = tow_host_buffer(size ? malloc(size) : NULL, size);
    }
    return count;
}

typedef enum action {
    SEND,
    RECV,
    RECV_ANY,
    FLUSH,
    CLOSE,
    ACCEPT,
    CANCEL,
    PROBE,
    TICK,
    PUT_BACK,
    HOLD_IO,
    SHUT,
    ACTIONS
} action;

static tow_status start(input *in, action what, tow_peer *peer, slot *one)
{
    tow_op_options options = {.size = sizeof options, .timeout = choose(in, 4) ? TOW_FOREVER : 100};
    if (what == ACCEPT)
        return tow_node_accept(rig_node, &options, &one->op);
    if (what == FLUSH)
        return choose(in, 2) ? tow_peer_flush(peer, &options, &one->op)
                             : tow_node_flush(rig_node, &options, &one->op);
    if (what == CLOSE) {
        options.flags = choose(in, 2) ? TOW_ABORT : 0;
        return tow_peer_close(peer, &options, &one->op);
    }
    options.space = take_space(in) % TOW_SPACES;
    uint64_t tag = take_number(in);
    size_t count = take_buffer(in, one);
    if (what == SEND)
        return tow_peer_send(peer, one->parts, count, tag, &options, &one->op);
    options.flags = choose(in, 2) ? TOW_DISCARD : 0;
    const tow_buffer *parts = choose(in, 2) ? one->parts : NULL;
    return tow_mailbox_recv(&rig_node->mailbox, what == RECV ? peer : NULL, parts, count, tag,
                            take_number(in), &options, &one->op);
}

/* Time jumps to the earliest deadline. */
static void tick(void)
{
    tow_engine *engine = &rig_node->engine;
    tow_engine_lock(engine);
    for (size_t i = 0; i < peer_count; i++)
        TOW_LIST_EACH (entry, &((tow_msg_peer *)peers[i])->bulk.cancelled)
            TOW_CONTAINER_OF(entry, tow_bulk, waiting)->abort_at = 0;
    tow_timer *timer = engine->timers;
    if (timer) {
        tow_timer_stop(engine, timer);
        timer->fire(timer);
    }
    tow_engine_unlock(engine);
}

static void shut(bool abort)
{
    tow_engine_lock(&rig_node->engine);
    tow_cm_close(&rig_node->cm, abort ? TOW_ABORT : 0);
    tow_mailbox_close(&rig_node->mailbox);
    tow_engine_unlock(&rig_node->engine);
}

void rig_act(input *in, tow_peer *peer)
{
    action what = choose(in, ACTIONS);
    slot *one = &slots[choose(in, SLOTS)];
    tow_message message;
    /* A program gets hold of a peer only once that has opened. */
    bool known = peer && peer->state != TOW_PEER_OPENING;
    if (what <= ACCEPT && !one->op && (known || what == RECV_ANY || what == ACCEPT))
        REQUIRE(start(in, what, peer, one) == TOW_OK);
    else if (what == CANCEL && one->op)
        tow_op_cancel(one->op);
    else if (what == PROBE && tow_node_probe(rig_node, take_number(in), 1, 0, &message))
        tow_peer_release(message.peer);
    else if (what == TICK)
        tick();
    else if (what == PUT_BACK)
        puts_back = !puts_back;
    else if (what == HOLD_IO)
        holds_io = !holds_io;
    else if (what == SHUT)
        shut(false);
    reap(puts_back);
}

void rig_finish(void)
{
    tow_engine *engine = &rig_node->engine;
    const tow_mailbox *mailbox = &rig_node->mailbox;
    puts_back = holds_io = false;
    shut(true);
    rig_drive();
    /* The GPU thread takes its own time, which only the fuzzer's timeout limits. */
    const tow_backoff_poller *gpu = &rig_node->gpu.backoff_poller;
    for (int ticks = 0; !tow_list_empty(&mailbox->cm->peers) || gpu->timer.due;) {
        if (tow_list_empty(&gpu->poll_entries))
            REQUIRE(++ticks <= 100);
        else
            sched_yield();
        tick();
        rig_drive();
    }
    tow_engine_lock(engine);
    tow_regions_shut_down(&rig_node->regions);
    tow_engine_unlock(engine);
    while (peer_count)
        tow_peer_release(peers[--peer_count]);
    REQUIRE(tow_list_empty(&engine->ops) && tow_list_empty(&engine->polling) && !engine->timers);
    REQUIRE(!mailbox->committed && !mailbox->cm->arriving_count);
    REQUIRE(!mailbox->stats.unexpected_bytes && !mailbox->stats.posted_receives &&
            !mailbox->stats.queued_sends);
    REQUIRE(!mailbox->receives.keys && !mailbox->unexpected_msgs.keys && !mailbox->offers.keys &&
            !mailbox->pulls.keys && !engine->io.unfinished);
    tow_engine_lock(engine);
    tow_engine_release(engine);
    tow_engine_unlock(engine);
    REQUIRE(!rig_node);
}
