/* How the end of an op becomes its result or its exception.
 *
 * An op is pending, then settled (Python has seen it end, and let go of the buffer), then
 * delivered (the program has the outcome). Until it is delivered, a waiter that leaves can abandon
 * it: a receive, an accept or a connect that succeeded is then undone, and counts as cancelled.
 *
 * Letting go of a buffer and making an object can run any code, on any thread. So each step records
 * itself before it does either, or looks again afterwards. */
#include "ext.h"

static void undo(OpState *state)
{
    if (state->status == TOW_OK && !state->delivered && tow_op_put_back(state->op) == TOW_OK)
        state->status = TOW_CANCELLED;
}

static void settle(Op *self, tow_status status)
{
    OpState *state = &self->state;
    state->status = status;
    if (state->kind == OP_GATHER) {
        gather_settle(self);
        return;
    }
    if (state->abandoned)
        undo(state);
    if (state->into)
        state->fingerprint = hold_fingerprint(&self->hold);
    hold_release(&self->hold);
    hold_release(&self->second);
    if (state->status != TOW_OK)
        Py_CLEAR(state->into);
}

bool op_settle(Op *self)
{
    if (self->state.status != TOW_PENDING)
        return true;
    tow_status status = tow_op_status(self->state.op);
    if (status == TOW_PENDING && self->state.fork_count == fork_count)
        return false;
    settle(self, status == TOW_PENDING ? TOW_CLOSED : status);
    return true;
}

/* The library reads the message back out of the buffer. That was let go when the op was settled, so
 * it is taken again; if it has moved since, the program has used the message. */
static void undo_settled_receive(OpState *state)
{
    BufferHold hold;
    Parts parts;
    PyObject *into = Py_NewRef(state->into);
    if (hold_take(&hold, into, true, &parts) == 0) {
        if (hold_fingerprint(&hold) == state->fingerprint)
            undo(state);
        parts_free(&parts);
        hold_release(&hold);
    }
    PyErr_Clear();
    Py_DECREF(into);
}

bool op_abandon(Op *self)
{
    OpState *state = &self->state;
    if (state->delivered || state->fork_count != fork_count)
        return false;
    state->abandoned = true;
    if (state->status == TOW_PENDING) {
        tow_op_cancel(state->op);
        op_settle(self);
        return true;
    }
    if (state->kind == OP_GATHER)
        return gather_undo(self);
    if (state->status != TOW_OK)
        return false;
    if (state->into)
        undo_settled_receive(state);
    else
        undo(state);
    return state->status != TOW_OK;
}

static PyObject *make_result(Op *self)
{
    return self->state.kind->result ? self->state.kind->result(self) : Py_NewRef(Py_None);
}

static const char *failure_text(const OpState *state)
{
    tow_status own = tow_op_status(state->op);
    if (own == state->status)
        return tow_op_error(state->op);
    return own == TOW_PENDING ? INHERITED_TEXT : "the op was undone, as its waiter had left";
}

static int add_size(PyObject *exception, const tow_message *message)
{
    PyObject *size = PyLong_FromUnsignedLongLong(message->size);
    int outcome = size ? PyObject_SetAttr(exception, names[NAME_size], size) : -1;
    Py_XDECREF(size);
    return outcome;
}

static PyObject *make_exception(Op *self)
{
    const OpState *state = &self->state;
    if (state->status == TOW_CANCELLED && state->interrupts > 0)
        return call_helper("towline._asyncio", "Cancelled", "(N)",
                           text_or_none(failure_text(state)));
    Op *failed = state->kind == OP_GATHER ? gather_failed_member(self) : NULL;
    if (failed)
        return op_exception(failed);
    PyObject *exception =
        PyObject_CallFunction(error_class(state->status), "N", text_or_none(failure_text(state)));
    const tow_message *message = state->status == TOW_TRUNCATED ? tow_op_message(state->op) : NULL;
    if (exception && message && add_size(exception, message) < 0)
        Py_CLEAR(exception);
    if (exception && state->status == TOW_PEER_LOST && actor_call_explain_loss(self, exception) < 0)
        Py_CLEAR(exception);
    return exception;
}

static PyObject *deliver(Op *self)
{
    OpState *state = &self->state;
    state->delivered = true;
    if (!state->outcome) {
        PyObject *outcome = state->status == TOW_OK ? make_result(self) : make_exception(self);
        if (state->outcome)
            Py_XDECREF(outcome);
        else
            state->outcome = outcome;
        if (state->outcome)
            Py_CLEAR(state->gpu_tail);
        if (!outcome)
            return NULL;
    }
    return Py_NewRef(state->outcome);
}

PyObject *op_result(Op *self)
{
    OpState *state = &self->state;
    if (state->status == TOW_OK)
        return deliver(self);
    if (state->only_log_failure) {
        if (!state->delivered)
            log_unseen_failure(state->op, state->kind);
        state->delivered = true;
        Py_RETURN_NONE;
    }
    /* The traceback would otherwise grow with each raise. */
    PyObject *exception = deliver(self);
    if (exception)
        PyException_SetTraceback(exception, Py_None);
    return raise_object(exception);
}

PyObject *op_exception(Op *self)
{
    if (self->state.status == TOW_OK && self->state.fallible) {
        PyObject *result = deliver(self);
        if (!result)
            return take_exception();
        Py_DECREF(result);
    }
    return self->state.status == TOW_OK ? Py_NewRef(Py_None) : deliver(self);
}
