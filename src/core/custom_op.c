#include "core/custom_op.h"

typedef struct custom_op {
    tow_op op;
    tow_op *stopping; /* NULL once that has ended. */
    tow_op_kind kind;
    char name[32];
} custom_op;

_Static_assert(sizeof(custom_op) <= TOW_OP_SIZE, "a custom op fits an op");

static void signal_stop(tow_op *op)
{
    tow_op *stopping = ((custom_op *)op)->stopping;
    ((custom_op *)op)->stopping = NULL;
    if (stopping)
        tow_op_finish(stopping, TOW_OK);
}

/* Only its custom op ends it, so that the two never disagree. */
static void ignore_stop(tow_op *op)
{
    (void)op;
}

tow_op *tow_custom_op_begin(tow_engine *engine, const char *name, const tow_op_settings *settings,
                            tow_op **stopping)
{
    static const tow_op_kind kind = {.name = "stop request", .stop = ignore_stop};
    tow_op *request = tow_op_begin(engine, &kind, &(tow_op_settings){.timeout = TOW_NEVER});
    custom_op *self = request ? (custom_op *)tow_op_begin(engine, &kind, settings) : NULL;
    if (!self) {
        if (request) {
            tow_op_finish(request, TOW_OK);
            tow_op_unref(request);
        }
        return NULL;
    }
    tow_format(self->name, sizeof self->name, "%s", name);
    self->kind = (tow_op_kind){.name = self->name, .stop = signal_stop};
    self->op.kind = &self->kind;
    *stopping = self->stopping = request;
    return &self->op;
}

tow_status tow_op_complete(tow_op *op, tow_status result, const char *error)
{
    tow_engine *engine = op->engine;
    if (!engine || op->kind->stop != signal_stop || result == TOW_PENDING)
        return tow_fail(TOW_INVALID, "tow_op_complete() takes an op of tow_node_custom_op(), and a "
                                     "status other than TOW_PENDING");
    tow_status status = tow_engine_enter(engine);
    if (status != TOW_OK)
        return status;
    signal_stop(op);
    if (!tow_op_pending(op))
        status = tow_fail(TOW_INVALID, "the op was completed already");
    else if (result == TOW_OK)
        tow_op_finish(op, TOW_OK);
    else if (result == TOW_CANCELLED && op->stopping)
        tow_op_stopped(op);
    else
        tow_op_fail(op, result, "%s", error ? error : tow_status_name(result));
    tow_engine_unlock(engine);
    return status;
}
