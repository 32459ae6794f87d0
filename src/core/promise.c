/* A promise and its target share an engine, and so a lock. The promise keeps a reference to the
 * target until it is freed, since its own `message` and `data` point into the target's. */
#include "core/promise.h"

typedef struct promise {
    tow_op op;
    tow_op *target; /* NULL until tow_op_resolve(). */
    tow_watch watch;
} promise;

_Static_assert(sizeof(promise) <= TOW_OP_SIZE, "a promise fits an op");

static void stop(tow_op *op)
{
    tow_op *target = ((promise *)op)->target;
    if (target)
        tow_op_stop(target, TOW_CANCELLED);
    else
        tow_op_stopped(op);
}

static void dispose(tow_op *op)
{
    tow_op *target = ((promise *)op)->target;
    if (target && target->engine)
        tow_op_unref(target);
}

static const tow_op_kind kind = {.name = "promise", .stop = stop, .dispose = dispose};

tow_op *tow_promise_begin(tow_engine *engine, const tow_op_settings *settings)
{
    tow_op *op = tow_op_begin(engine, &kind, settings);
    if (op)
        ((promise *)op)->target = NULL;
    return op;
}

static void on_target_ended(tow_watch *watch, tow_op *target)
{
    tow_op *op = &TOW_CONTAINER_OF(watch, promise, watch)->op;
    op->peer_info = NULL;
    op->has_message = target->has_message;
    op->message = target->message;
    op->data = target->data;
    op->gpu_tail = target->gpu_tail;
    if (target->status == TOW_OK)
        tow_op_finish(op, TOW_OK);
    else if (target->status == TOW_CANCELLED && op->stopping)
        tow_op_stopped(op);
    else
        tow_op_fail(op, target->status, "%s", tow_op_error(target));
}

tow_status tow_op_resolve(tow_op *op, tow_op *target)
{
    tow_engine *engine = op->engine;
    if (op->kind != &kind || target->kind == &kind || (target->engine && target->engine != engine))
        return tow_fail(TOW_INVALID, "tow_op_resolve() takes an op of tow_node_promise(), and "
                                     "another kind of op of the same node");
    tow_status status = tow_engine_enter(engine);
    if (status != TOW_OK)
        return status;
    promise *self = (promise *)op;
    if (self->target || !tow_op_pending(op)) {
        status = tow_fail(TOW_INVALID, "the promise has ended, or was resolved already");
    } else {
        if (target->engine)
            target->references++;
        self->target = target;
        op->peer_info = target->peer_info;
        tow_op_watch(target, &self->watch, on_target_ended);
    }
    tow_engine_unlock(engine);
    return status;
}
