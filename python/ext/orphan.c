/* Ops that the program dropped without looking at their outcome.
 *
 * A pending one keeps its buffer, but not its node, until the callback thread sees it end. */
#include "ext.h"

typedef struct Orphan {
    OpKind kind;
    bool abandoned;
    bool reported;
    BufferHold hold, second;
} Orphan;

static void complete(tow_op *op, OpKind kind, bool undo, bool reported)
{
    bool succeeded = tow_op_status(op) == TOW_OK;
    if (succeeded && undo)
        tow_op_put_back(op);
    if (!succeeded && !reported)
        log_unseen_failure(op, kind);
}

static void on_end(tow_op *op, void *context)
{
    Orphan *orphan = context;
    complete(op, orphan->kind, orphan->abandoned, orphan->reported);
    hold_release(&orphan->hold);
    hold_release(&orphan->second);
    PyMem_Free(orphan);
    tow_op_release(op);
}

/* If no callback can be added, the buffer is never released. That leaks it, but releasing it could
 * corrupt memory. */
static void watch(Op *op)
{
    Orphan *orphan = PyMem_Malloc(sizeof *orphan);
    tow_op_ignore(op->state.op);
    if (orphan)
        *orphan =
            (Orphan){op->state.kind, op->state.abandoned, op->state.reported, op->hold, op->second};
    op->hold.count = op->second.count = 0;
    op->hold.several = op->second.several = NULL;
    PyObject *kind, *exception, *traceback;
    PyErr_Fetch(&kind, &exception, &traceback);
    if (orphan && callbacks_add(op->state.op, on_end, orphan) == 0)
        op->state.op = NULL;
    else
        PyMem_Free(orphan);
    PyErr_Restore(kind, exception, traceback);
}

void orphan_adopt(Op *op)
{
    const OpState *state = &op->state;
    if (state->fork_count != fork_count)
        return;
    if (tow_op_status(state->op) == TOW_PENDING)
        watch(op);
    else
        complete(state->op, state->kind, state->abandoned && state->status == TOW_PENDING,
                 state->reported);
}
