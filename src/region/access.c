/* Reads, writes and atomics, from their start to their end. Each goes through its region's window
 * if that suits it, and otherwise in fragments. One that has segments can do both (segments.c). */
#include "region/access.h"
#include "gpu/span.h"
#include "message/mailbox.h"
#include "region/batch.h"
#include "region/concat.h"
#include "region/fragments.h"
#include "region/segments.h"
#include "region/steps.h"

typedef struct tow_notification {
    tow_watch watch;
    tow_access *access;
    tow_op *send;
    tow_list link; /* In its peer's `notifications`, unless it has become void. */
    uint64_t tag;
    size_t size;
    char bytes[];
} tow_notification;

static tow_region_peer *region_peer_of(const tow_access *access)
{
    return tow_region_peer_of(access->remote->peer);
}

/* A close on this side lets accesses finish. One on the other side does not. */
static bool cut_off(const tow_peer *peer)
{
    return peer->heard_bye || tow_peer_state_of(peer) > TOW_PEER_DRAINING;
}

bool tow_access_must_halt(const tow_access *access)
{
    return access->failure || access->op.stopping || access->remote->revoked ||
           cut_off(access->remote->peer);
}

static bool whole(const tow_access *access)
{
    return !access->batch.window && access->batch.at == access->batch.count && !access->failure &&
           !access->cut_short && !access->fragments && !access->window_segments;
}

static void fail(tow_access *access)
{
    static const char *const causes[] = {
        [TOW_NOT_FOUND] = "its owner has closed it. Look the name up again for a later one",
        [TOW_ACCESS_DENIED] = "it is read-only. Have its owner expose it as writable",
        [TOW_OUT_OF_BOUNDS] = ("an atomic needs 8 bytes in one piece of the region, at an address "
                               "that is a multiple of 8"),
        [TOW_NO_MEMORY] = "memory ran out on one side",
        [TOW_SYSTEM] = "the memory of the region or of the buffer is not there. Was it freed?",
    };
    tow_op *op = &access->op;
    const tow_remote *obstacle = access->segments ? tow_segments_obstacle(access) : NULL;
    const tow_remote *remote = obstacle ? obstacle : access->remote;
    if (!access->failure && op->stopping)
        tow_op_stopped(op);
    else if (!access->failure && tow_peer_state_of(remote->peer) != TOW_PEER_OPEN)
        tow_peer_fail(remote->peer, op);
    else
        tow_op_fail(op, access->failure ? access->failure : TOW_NOT_FOUND,
                    "the %s on %s \"%.300s\" of %s failed: %s", op->kind->name,
                    remote->members ? "a region of the concatenation that begins with"
                                    : "the region",
                    remote->name, remote->peer->peer_info.name,
                    causes[access->failure ? access->failure : TOW_NOT_FOUND]);
}

static void succeed(tow_access *access)
{
    tow_regions *regions = region_peer_of(access)->regions;
    if (access->batch.opcode == TOW_READ)
        regions->bytes_read += access->batch.size;
    if (access->batch.opcode == TOW_WRITE)
        regions->bytes_written += access->batch.size;
    tow_op_finish(&access->op, TOW_OK);
}

static void on_notified(tow_watch *watch, tow_op *send)
{
    tow_access *access = TOW_CONTAINER_OF(watch, tow_notification, watch)->access;
    if (send->status == TOW_OK)
        succeed(access);
    else
        tow_op_fail(&access->op, send->status,
                    "the %s is complete, but its owner was not notified: %s", access->op.kind->name,
                    tow_op_error(send));
}

static void notify(tow_access *access)
{
    tow_notification *notification = access->notification;
    tow_span span = tow_span_of(notification->bytes, notification->size);
    tow_op_settings settings = {.timeout = TOW_NEVER, .space = access->op.space};
    tow_list_remove(&access->link);
    bool voided = tow_list_empty(&notification->link);
    tow_list_remove(&notification->link);
    if (voided) {
        tow_op_fail(&access->op, TOW_CANCELLED,
                    "the %s is complete, but its owner was not notified, since an earlier write to "
                    "that peer failed. See to that one, and notify again",
                    access->op.kind->name);
        return;
    }
    notification->send =
        tow_send_message(access->remote->peer, &span, notification->tag, &settings);
    if (!notification->send) {
        access->failure = TOW_NO_MEMORY;
        fail(access);
    } else {
        tow_op_watch(notification->send, &notification->watch, on_notified);
    }
}

void tow_access_pump(tow_region_peer *region_peer)
{
    tow_fragments_send(region_peer);
    TOW_LIST_EACH (entry, &region_peer->initiator.accesses) {
        if (!whole(TOW_CONTAINER_OF(entry, tow_access, link)))
            break;
        notify(TOW_CONTAINER_OF(entry, tow_access, link));
    }
}

static void resume(tow_batch *batch)
{
    tow_access *access = TOW_CONTAINER_OF(batch, tow_access, batch);
    tow_steps_schedule(region_peer_of(access)->regions, &access->step);
}

void tow_access_leave_window(tow_access *access, tow_remote *remote, tow_batch *batch,
                             tow_batch_result step)
{
    batch->window = NULL;
    tow_remote_leave_window(remote);
    if (step == TOW_BATCH_DONE)
        region_peer_of(access)->regions->one_sided_bytes += batch->size;
    else if (step == TOW_BATCH_REFUSED)
        tow_list_move(&region_peer_of(access)->initiator.queue, &access->queue_link);
    else if (step == TOW_BATCH_HALTED)
        access->cut_short = true;
    else
        access->failure = step == TOW_BATCH_REVOKED ? TOW_NOT_FOUND : TOW_SYSTEM;
}

static void take_step(tow_access *access)
{
    tow_batch_result step =
        tow_remote_step(access->remote, &access->batch, tow_access_must_halt(access));
    tow_list_remove(&access->step.link);
    if (step == TOW_BATCH_AGAIN)
        resume(&access->batch);
    else if (step != TOW_BATCH_WAIT)
        tow_access_leave_window(access, access->remote, &access->batch, step);
}

/* A notification vouches for the writes that were in flight when its access began. */
static void void_later_notifications(const tow_access *access)
{
    tow_list *notifications = &region_peer_of(access)->initiator.notifications;
    while (!tow_list_empty(notifications) &&
           TOW_CONTAINER_OF(notifications->prev, tow_notification, link)->access->serial >
               access->serial)
        tow_list_remove(notifications->prev);
}

void tow_access_progress(tow_access *access)
{
    bool halt = tow_access_must_halt(access);
    if (halt && access->window_segments)
        tow_segments_halt(access);
    if (halt && access->batch.window)
        take_step(access);
    else if (halt)
        tow_fragments_give_up(access);
    if (access->batch.window || access->window_segments || access->fragments ||
        !(halt || whole(access)))
        return;
    tow_list_remove(&access->queue_link);
    if (whole(access) && access->notification && !access->op.stopping)
        return; /* Its turn to notify will come. */
    bool succeeded = whole(access) && !access->notification;
    if (!whole(access) && access->batch.opcode != TOW_READ && !cut_off(access->remote->peer))
        void_later_notifications(access);
    tow_list_remove(&access->link);
    if (access->notification)
        tow_list_remove(&access->notification->link);
    if (succeeded)
        succeed(access);
    else
        fail(access);
}

void tow_access_progress_all(tow_region_peer *region_peer)
{
    TOW_LIST_EACH (entry, &region_peer->initiator.accesses)
        tow_access_progress(TOW_CONTAINER_OF(entry, tow_access, link));
    tow_access_pump(region_peer);
}

/* The access may hold the last reference to its peer. */
void tow_access_move_on(tow_access *access)
{
    tow_peer *peer = tow_peer_ref(access->remote->peer);
    tow_access_progress(access);
    tow_access_pump(tow_region_peer_of(peer));
    tow_peer_advance(peer);
    tow_peer_unref(peer);
}

static void run_step(tow_task *step)
{
    tow_access *access = TOW_CONTAINER_OF(step, tow_access, step);
    take_step(access);
    tow_access_move_on(access);
}

static void stop(tow_op *op)
{
    tow_access *access = (tow_access *)op;
    if (access->notification && access->notification->send)
        tow_op_stop(access->notification->send, op->stopping);
    else
        tow_access_move_on(access);
}

static void free_contents(tow_access *access)
{
    free(access->notification);
    if (access->segments)
        tow_segments_free(access);
    if (access->batch.blocks != &access->only_block)
        free(access->batch.blocks);
    tow_span_free(&access->batch.local);
}

static void dispose(tow_op *op)
{
    tow_access *access = (tow_access *)op;
    if (access->notification && access->notification->send)
        tow_op_unref(access->notification->send);
    free_contents(access);
    tow_remote_unref(access->remote);
}

static const tow_op_kind kinds[] = {
    [TOW_READ] = {.name = "read", .stop = stop, .dispose = dispose},
    [TOW_WRITE] = {.name = "write", .stop = stop, .dispose = dispose},
    [TOW_FETCH_ADD] = {.name = "fetch_add", .stop = stop, .dispose = dispose},
    [TOW_COMPARE_SWAP] = {.name = "compare_swap", .stop = stop, .dispose = dispose},
};

/* The failure that is known before a byte has moved, if any. */
static tow_status refusal(const tow_access *access)
{
    if (!access->remote->members)
        return access->batch.opcode == TOW_READ || access->remote->writable ? TOW_OK
                                                                            : TOW_ACCESS_DENIED;
    const tow_remote *obstacle = access->segments ? tow_segments_obstacle(access) : NULL;
    return !obstacle ? TOW_OK : obstacle->revoked ? TOW_NOT_FOUND : TOW_ACCESS_DENIED;
}

static void launch(tow_access *access)
{
    tow_remote *remote = access->remote;
    tow_region_peer *region_peer = region_peer_of(access);
    tow_batch *batch = &access->batch;
    access->failure = refusal(access);
    if (tow_access_must_halt(access) || tow_peer_state_of(remote->peer) != TOW_PEER_OPEN) {
        fail(access);
        return;
    }
    access->serial = ++region_peer->initiator.last_id;
    tow_list_append(&region_peer->initiator.accesses, &access->link);
    if (access->notification) {
        access->notification->access = access;
        tow_list_append(&region_peer->initiator.notifications, &access->notification->link);
    }
    if (access->segments) {
        tow_segments_launch(access);
    } else if (batch->count && tow_remote_window_suits(remote, batch)) {
        batch->window = remote->window;
        remote->users++;
    }
    if (batch->window && batch->size <= TOW_ACCESS_AT_ONCE)
        take_step(access);
    else if (batch->window)
        resume(batch);
    else if (batch->count)
        tow_list_move(&region_peer->initiator.queue, &access->queue_link);
    tow_access_progress(access);
    tow_access_pump(region_peer);
}

/* Takes over what `plan` owns, unless it returns NULL. `result` is that of tow_batch_plan(). */
static tow_op *begin(tow_access *plan, tow_status result, const tow_op_settings *settings)
{
    tow_remote *remote = plan->remote;
    tow_op *op = tow_op_begin(remote->peer->engine, &kinds[plan->batch.opcode], settings);
    tow_access *access = (tow_access *)op;
    if (!op)
        return NULL;
    memcpy(&access->batch, &plan->batch, sizeof *access - offsetof(tow_access, batch));
    if (plan->batch.blocks == &plan->only_block)
        access->batch.blocks = &access->only_block;
    access->batch.resume = resume;
    access->step.run = run_step;
    tow_list_init(&access->step.link);
    tow_list_init(&access->queue_link);
    op->peer_info = &remote->peer->peer_info;
    op->size = plan->batch.size;
    remote->references++;
    if (result == TOW_OK)
        launch(access);
    else
        tow_op_fail(op, result, "%s", tow_last_error());
    return op;
}

static tow_status submit(tow_access *plan, tow_status result, const tow_op_options *options,
                         tow_op **op)
{
    tow_engine *engine = plan->remote->peer->engine;
    tow_op_settings settings;
    tow_status status = result == TOW_NO_MEMORY ? result : tow_op_enter(engine, options, &settings);
    if (status == TOW_OK)
        status = tow_op_leave(engine, begin(plan, result, &settings), op);
    if (status != TOW_OK)
        free_contents(plan);
    return status;
}

static tow_status check_options(const tow_access_options *access)
{
    if (access->size < sizeof *access)
        return tow_fail(TOW_INVALID,
                        "the options have no size: start from TOW_ACCESS_OPTIONS_INIT");
    if (access->notify && access->notify_size > TOW_NOTIFY_MAX)
        return tow_fail(TOW_INVALID,
                        "a notification has at most %d bytes, not %zu: send the rest as a message",
                        TOW_NOTIFY_MAX, access->notify_size);
    return TOW_OK;
}

static tow_status copy_notification(tow_access *plan, const tow_access_options *access)
{
    plan->notification = malloc(sizeof *plan->notification + access->notify_size);
    if (!plan->notification)
        return tow_fail_memory();
    *plan->notification = (tow_notification){.tag = access->tag, .size = access->notify_size};
    memcpy(plan->notification->bytes, access->notify, access->notify_size);
    return TOW_OK;
}

static tow_status transfer(tow_access_opcode opcode, tow_remote *remote, const tow_buffer *parts,
                           size_t count, const tow_access_options *access,
                           const tow_op_options *options, tow_op **op)
{
    static const tow_access_options plain = TOW_ACCESS_OPTIONS_INIT;
    tow_access plan = {.batch.opcode = opcode, .remote = remote};
    access = access ? access : &plain;
    tow_status status = check_options(access);
    if (status == TOW_OK)
        status = tow_span_init(&plan.batch.local, parts, count);
    if (status != TOW_OK)
        return status;
    status = tow_batch_plan(&plan.batch, &plan.only_block, remote, access);
    if (status == TOW_OK)
        status = tow_segments_plan(&plan);
    if (status == TOW_OK && access->notify)
        status = copy_notification(&plan, access);
    return submit(&plan, status, options, op);
}

tow_status tow_remote_read(tow_remote *remote, const tow_buffer *parts, size_t count,
                           const tow_access_options *access, const tow_op_options *options,
                           tow_op **op)
{
    return transfer(TOW_READ, remote, parts, count, access, options, op);
}

tow_status tow_remote_write(tow_remote *remote, const tow_buffer *parts, size_t count,
                            const tow_access_options *access, const tow_op_options *options,
                            tow_op **op)
{
    return transfer(TOW_WRITE, remote, parts, count, access, options, op);
}

static tow_status atomic(tow_access *plan, uint64_t offset, const tow_op_options *options,
                         tow_op **op)
{
    plan->remote = tow_remote_locate(plan->remote, &offset);
    tow_access_options access = {sizeof access, .offset = offset};
    plan->batch.local = tow_span_of(NULL, sizeof(uint64_t));
    return submit(plan, tow_batch_plan(&plan->batch, &plan->only_block, plan->remote, &access),
                  options, op);
}

tow_status tow_remote_fetch_add(tow_remote *remote, uint64_t offset, uint64_t value,
                                const tow_op_options *options, tow_op **op)
{
    tow_access plan = {.batch = {.opcode = TOW_FETCH_ADD, .operands = {value}}, .remote = remote};
    return atomic(&plan, offset, options, op);
}

tow_status tow_remote_compare_swap(tow_remote *remote, uint64_t offset, uint64_t expected,
                                   uint64_t value, const tow_op_options *options, tow_op **op)
{
    tow_access plan = {.batch = {.opcode = TOW_COMPARE_SWAP, .operands = {value, expected}},
                       .remote = remote};
    return atomic(&plan, offset, options, op);
}

uint64_t tow_op_old_value(const tow_op *op)
{
    bool is_atomic = op->kind == &kinds[TOW_FETCH_ADD] || op->kind == &kinds[TOW_COMPARE_SWAP];
    return is_atomic && tow_op_status(op) == TOW_OK ? ((const tow_access *)op)->batch.operands[0]
                                                    : 0;
}
