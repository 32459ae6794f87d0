/* The Op type. How an op's end becomes a result is in outcome.c; asyncio's view is in future.c. */
#include "ext.h"

#include <stddef.h>

/* A signal does not interrupt the wait if it comes during a spin or goes to another thread. So
 * waits are cut into slices of this length. */
#define SIGNAL_CHECK_SECONDS 0.1

/* A callback that waits for an op holds up the others for this long. */
#define CALLBACK_WAIT_SECONDS 1e-3

static Freelist freelist;

void op_init(Op *self, Node *node, OpKind kind)
{
    static const OpState fresh = {.status = TOW_PENDING};
    self->state = fresh;
    self->state.kind = kind;
    self->state.fork_count = fork_count;
    self->state.node = (Node *)Py_XNewRef(node);
    self->hold.count = self->second.count = 0;
    self->hold.several = self->second.several = NULL;
}

Op *op_new(Node *node, OpKind kind)
{
    Op *self = freelist_take(&freelist, &OpType);
    if (self)
        op_init(self, node, kind);
    return self;
}

PyObject *op_started(Op *self, tow_status status)
{
    if (status != TOW_OK) {
        raise_status(status);
        Py_DECREF(self);
        return NULL;
    }
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

/* The collector must not clear a buffer that the library still uses, so the buffer is visited only
 * once the op has ended. */
static int op_traverse(Op *self, visitproc visit, void *arg)
{
    Py_VISIT(self->state.members);
    Py_VISIT(self->state.into);
    Py_VISIT(self->state.outcome);
    Py_VISIT(self->state.subject);
    Py_VISIT(self->state.cancel_message);
    Py_VISIT(self->state.idle_loop);
    if (self->hold.count == 0 || tow_op_status(self->state.op) == TOW_PENDING)
        return 0;
    int stop = hold_traverse(&self->hold, visit, arg);
    return stop ? stop : hold_traverse(&self->second, visit, arg);
}

/* The buffer is released before the collector clears its object, since a memoryview that still has
 * exports must not be cleared. */
static void op_finalize(Op *self)
{
    self->state.finalized = true;
    op_settle(self);
}

static int op_clear(Op *self)
{
    Py_CLEAR(self->state.into);
    Py_CLEAR(self->state.outcome);
    Py_CLEAR(self->state.subject);
    Py_CLEAR(self->state.gpu_tail);
    Py_CLEAR(self->state.cancel_message);
    Py_CLEAR(self->state.idle_loop);
    return 0;
}

static void op_dealloc(Op *self)
{
    OpState *state = &self->state;
    PyObject_GC_UnTrack(self);
    if (state->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    /* The node is released first: if this op held its last reference, that ends the op. */
    Py_XDECREF(state->node);
    if (state->op && !state->delivered)
        orphan_adopt(self);
    hold_release(&self->hold);
    hold_release(&self->second);
    if (state->payload)
        Py_DECREF(state->payload);
    else
        tow_op_release(state->op);
    op_clear(self);
    Py_XDECREF(state->members);
    if (state->finalized)
        PyObject_GC_Del(self);
    else
        freelist_give(&freelist, self);
}

static PyObject *op_repr(Op *self)
{
    const char *kind = self->state.kind->name;
    if (!op_settle(self))
        return PyUnicode_FromFormat("<towline.Op %s pending>", kind);
    tow_status status = self->state.status;
    return PyUnicode_FromFormat("<towline.Op %s %s%s>", kind, status == TOW_OK ? "" : "failed: ",
                                status == TOW_OK ? "done" : tow_status_name(status));
}

void op_wait_out(Op *self)
{
    while (!op_settle(self))
        WITHOUT_GIL(tow_op_wait(self->state.op));
}

static int wait_in_callback(Op *self, double seconds)
{
    bool brief = seconds <= CALLBACK_WAIT_SECONDS;
    WITHOUT_GIL(tow_op_wait_for(self->state.op, brief ? seconds : CALLBACK_WAIT_SECONDS));
    if (op_settle(self) || brief)
        return 0;
    callbacks_let_others_run();
    WITHOUT_GIL(tow_op_wait_for(self->state.op, seconds - CALLBACK_WAIT_SECONDS));
    return op_settle(self) ? 0 : serving_check_wait(self);
}

static int wait_one_slice(Op *self, double seconds)
{
    if (callbacks_run_here())
        return wait_in_callback(self, seconds);
    WITHOUT_GIL(tow_op_wait_for(self->state.op, seconds));
    return PyErr_CheckSignals();
}

static PyObject *raise_expired(const Op *self, double seconds)
{
    char text[160];
    PyOS_snprintf(text, sizeof text,
                  "the %s has not ended within %g s, and runs on: wait again, or cancel() it",
                  self->state.kind->name, seconds);
    PyErr_SetString(PyExc_TimeoutError, text);
    return NULL;
}

/* Signals are checked after the last slice too: one that came just then would otherwise be raised
 * a moment later, and take the message with it. */
PyObject *op_wait(Op *self, double seconds)
{
    bool limited = seconds < TOW_FOREVER;
    double left = seconds, deadline = limited ? clock_now() + seconds : 0;
    while (!op_settle(self)) {
        if (left < 0)
            return raise_expired(self, seconds);
        if (wait_one_slice(self, left < SIGNAL_CHECK_SECONDS ? left : SIGNAL_CHECK_SECONDS) < 0) {
            PyObject *interrupt = take_exception();
            op_abandon(self);
            op_wait_out(self);
            return raise_object(interrupt);
        }
        if (limited)
            left = deadline - clock_now();
    }
    return op_result(self);
}

static PyObject *op_wait_method(Op *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"wait", 0, 1, {NAME_timeout}};
    PyObject *values[MAX_PARAMETERS];
    tow_op_options options = {.timeout = TOW_FOREVER};
    if ((nargs || kwnames) && (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
                               parse_timeout(values[0], &options) < 0))
        return NULL;
    return op_wait(self, options.timeout);
}

static PyObject *refuse_pending(Op *self)
{
    return raise_object(call_helper("towline._asyncio", "NotDone", "(s)", self->state.kind->name));
}

static PyObject *op_done(Op *self, PyObject *unused UNUSED)
{
    return PyBool_FromLong(op_settle(self));
}

static PyObject *op_poll(Op *self, PyObject *unused UNUSED)
{
    if (!op_settle(self))
        WITHOUT_GIL(tow_op_poll(self->state.op));
    return PyBool_FromLong(op_settle(self));
}

static PyObject *op_result_now(Op *self, PyObject *unused UNUSED)
{
    return op_settle(self) ? op_result(self) : refuse_pending(self);
}

static PyObject *op_exception_now(Op *self, PyObject *unused UNUSED)
{
    return op_settle(self) ? op_exception(self) : refuse_pending(self);
}

static void run_on_done(tow_op *ended UNUSED, void *context)
{
    PyObject *call = context;
    PyObject *function = PyTuple_GET_ITEM(call, 0), *op = PyTuple_GET_ITEM(call, 1);
    op_settle((Op *)op);
    PyObject *result = callbacks_stopped() ? Py_NewRef(Py_None) : PyObject_CallOneArg(function, op);
    if (!result)
        log_callback_failure(function);
    Py_XDECREF(result);
    Py_DECREF(call);
}

static PyObject *op_on_done(Op *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"on_done", 1, 1, {NAME_fn}};
    PyObject *values[MAX_PARAMETERS];
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0)
        return NULL;
    if (!PyCallable_Check(values[0]))
        return PyErr_Format(PyExc_TypeError, "on_done() needs a function of the op, not %s",
                            Py_TYPE(values[0])->tp_name);
    if (self->state.fork_count != fork_count)
        return PyErr_Format(error_class(TOW_CLOSED), INHERITED_TEXT);
    PyObject *call = PyTuple_Pack(2, values[0], self);
    if (!call || callbacks_add(self->state.op, run_on_done, call) < 0) {
        Py_XDECREF(call);
        return NULL;
    }
    Py_RETURN_NONE;
}

/* An op is only yielded in order to be waited for, so there is no state to keep.
 *
 * None tells asyncio that the op is no future. While no loop runs, the op cannot know which loop
 * is about to, and loop.run_until_complete() refuses a future of another. So it wraps the op in a
 * task. */
PyObject *op_get_blocking(PyObject *self UNUSED, void *closure UNUSED)
{
    PyObject *loop = running_loop();
    if (loop && loop != Py_None)
        Py_SETREF(loop, Py_NewRef(Py_True));
    return loop;
}

int op_set_blocking(PyObject *self UNUSED, PyObject *value UNUSED, void *closure UNUSED)
{
    return 0;
}

static PyObject *get_cancel_message(Op *self, void *closure UNUSED)
{
    return Py_NewRef(self->state.cancel_message ? self->state.cancel_message : Py_None);
}

static PyMethodDef methods[] = {
    {"wait", METHOD(op_wait_method), FAST_KEYWORDS,
     "wait($self, /, timeout=None)\n--\n\n"
     "Blocks until the op has ended, and gives its result or raises its exception.\n\n"
     "Other threads run meanwhile. Ctrl-C cancels the op, and loses no message. After\n"
     "`timeout` seconds this raises the built-in TimeoutError, and the op runs on."},
    {"done", METHOD(op_done), METH_NOARGS,
     "done($self, /)\n--\n\nWhether the op has ended. Does not wait."},
    {"poll", METHOD(op_poll), METH_NOARGS,
     "poll($self, /)\n--\n\n"
     "Like done(), after advancing the op's node by one step on this thread. Does not wait.\n\n"
     "A loop that polls gets its news sooner than from the node's background thread."},
    {"result", METHOD(op_result_now), METH_NOARGS,
     "result($self, /)\n--\n\n"
     "Gives the result of an op that has ended, or raises its exception.\n\n"
     "Does not wait: a pending op raises asyncio.InvalidStateError."},
    {"exception", METHOD(op_exception_now), METH_NOARGS,
     "exception($self, /)\n--\n\n"
     "Gives the exception of an op that has ended, or None.\n\n"
     "Does not wait: a pending op raises asyncio.InvalidStateError."},
    {"cancel", METHOD(future_cancel), FAST_KEYWORDS,
     "cancel($self, /, msg=None)\n--\n\n"
     "Asks the op to end, and returns False if it already has.\n\n"
     "It then ends with its result or with Cancelled; a transfer that is moving gets 0.1 s\n"
     "to finish first. `msg` is for asyncio: passing it cancels the tasks that await the op."},
    {"on_done", METHOD(op_on_done), FAST_KEYWORDS,
     "on_done($self, /, fn)\n--\n\n"
     "Calls fn(op) once the op has ended, on a callback thread. Needs no event loop.\n\n"
     "Callbacks start in order and run one at a time, but later ones overtake one that waits. An\n"
     "exception from one is logged."},
    {"cancelled", METHOD(future_cancelled), METH_NOARGS,
     "cancelled($self, /)\n--\n\nFor asyncio: whether a cancel of its own ended the op."},
    {"get_loop", METHOD(future_get_loop), METH_NOARGS,
     "get_loop($self, /)\n--\n\nFor asyncio: the caller's loop. An op belongs to none."},
    {"add_done_callback", METHOD(future_add_done_callback), FAST_KEYWORDS,
     "add_done_callback($self, /, fn, *, context=None)\n--\n\n"
     "For asyncio: has the caller's loop call fn(op) once the op has ended."},
    {"remove_done_callback", METHOD(future_remove_done_callback), METH_O,
     "remove_done_callback($self, fn, /)\n--\n\n"
     "For asyncio: takes back add_done_callback(fn), and returns how many calls that removed."},
    {"_make_cancelled_error", METHOD(future_make_cancelled_error), METH_NOARGS, NULL},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS,
     "__class_getitem__($type, result, /)\n--\n\nOp[T] is an op whose result is a T."},
    {0},
};

static PyGetSetDef attributes[] = {
    {"_asyncio_future_blocking", op_get_blocking, op_set_blocking, NULL, NULL},
    {"_cancel_message", (getter)get_cancel_message, NULL, NULL, NULL},
    {0},
};

static PyAsyncMethods async_methods = {.am_await = (unaryfunc)awaiter_new};

PyTypeObject OpType = {
    STATIC_TYPE,
    .tp_name = "towline.Op",
    .tp_doc = "An operation that has started. Get its result with `await op` or `op.wait()`.\n\n"
              "It ends exactly once, whether or not it is kept, and from then on towline does not\n"
              "touch its buffer. To asyncio it is a future.",
    .tp_basicsize = sizeof(Op),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_weaklistoffset = offsetof(Op, state.weak_references),
    .tp_dealloc = (destructor)op_dealloc,
    .tp_traverse = (traverseproc)op_traverse,
    .tp_finalize = (destructor)op_finalize,
    .tp_clear = (inquiry)op_clear,
    .tp_repr = (reprfunc)op_repr,
    .tp_as_async = &async_methods,
    .tp_methods = methods,
    .tp_getset = attributes,
};
