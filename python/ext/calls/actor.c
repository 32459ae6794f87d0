/* A call to an actor: an Op whose result is what the method returned, or whose exception is what it
 * raised. towline.actors._wire describes the reply.
 *
 * The subtype adds the methods of a coroutine, so that asyncio.create_task() takes a call. Op
 * itself must not have them, since asyncio.wait() refuses coroutines. A call stays a future too, so
 * that asyncio.gather() makes no task for it, which would cost more than the call.
 *
 * A call that is made before its peer is connected waits on a promise: see queue_actor_call(). */
#include "calls/calls.h"

#include <stddef.h>
#include <structmember.h>

enum { CALLS_PER_POLL = 32 };

static PyObject *make_outcome(Op *op)
{
    PyObject *reply = object_of(op), *result = NULL;
    if (reply && !(PyTuple_CheckExact(reply) && PyTuple_GET_SIZE(reply) == 2))
        PyErr_SetString(error_class(TOW_MISMATCH), "the reply is not an actor's: use one towline");
    else if (reply && PyTuple_GET_ITEM(reply, 0) == Py_True)
        result = Py_NewRef(PyTuple_GET_ITEM(reply, 1));
    else if (reply)
        raise_object(
            call_helper("towline.actors._wire", "unpack", "(O)", PyTuple_GET_ITEM(reply, 1)));
    Py_XDECREF(reply);
    return result ? result : fail_after_all(op);
}

int actor_call_explain_loss(Op *op, PyObject *exception)
{
    ActorCall *self = (ActorCall *)op;
    if (!Py_IS_TYPE(op, &ActorCallType) || !self->connection || self->connection == Py_None)
        return 0;
    PyObject *done =
        PyObject_CallMethod(self->connection, "explain", "OO", self->serial, exception);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

static const OpClass call_kind = {.name = "call", .result = make_outcome};
static const OpClass tell_kind = {.name = "tell"};
static const tow_op_options options = {sizeof options, TOW_DEFAULT_TIMEOUT, TOW_GPU_TAIL, 0};

/* A thread that only starts calls would leave their replies to the background thread. Each reply
 * would then wake that thread, which costs more than the call. */
static void poll_periodically(Op *call)
{
    static unsigned calls;
    if (++calls % CALLS_PER_POLL)
        return;
    time_slice_note_spin(call);
    WITHOUT_GIL(tow_op_poll(call->state.op));
}

/* `args` are `tell`, `connection` and `serial`. */
static Op *call_new(Node *node, PyObject *const *args)
{
    bool tell = args[0] == Py_True;
    ActorCall *self = PyObject_GC_New(ActorCall, &ActorCallType);
    if (!self)
        return NULL;
    op_init(&self->op, node, tell ? &tell_kind : &call_kind);
    self->op.state.fallible = !tell;
    self->op.state.finalized = true; /* Keeps its memory out of the freelist of plain Ops. */
    self->connection = Py_NewRef(args[1]);
    self->serial = Py_NewRef(args[2]);
    self->awaiter = self->loop = self->callback = self->context = NULL;
    self->wasted = 0;
    return &self->op;
}

static PyObject *peer_call_actor(Peer *peer, PyObject *const *args, Py_ssize_t nargs)
{
    uint64_t tag = 0;
    if (check_count(nargs, 6) < 0 || parse_u64(args[1], "tag", &tag) < 0)
        return NULL;
    bool tell = args[3] == Py_True;
    Op *op = call_new(peer->node, args + 3);
    PyObject *started = op ? start_call(op, peer, args[0], tag, args[2], tell, &options) : NULL;
    if (started && !tell)
        poll_periodically(op);
    return started;
}

/* Before the connection */

/* The caller later gives the call a peer with _start(), or an exception with _fail(). */
static PyObject *queue_actor_call(Node *node, PyObject *const *args, Py_ssize_t nargs)
{
    Op *op = check_count(nargs, 3) < 0 ? NULL : call_new(node, args);
    return op ? op_started(op, tow_node_promise(node->node, NULL, &op->state.op)) : NULL;
}

/* The real call is made as an Op of its own. Once that resolves the promise, `self` takes over its
 * buffer. If `self` was cancelled first, the real call is cancelled and keeps the buffer itself. */
static PyObject *call_start(Op *self, PyObject *arguments)
{
    Peer *peer;
    PyObject *name, *buffer;
    unsigned long long tag;
    if (!PyArg_ParseTuple(arguments, "O!OKO", &PeerType, &peer, &name, &tag, &buffer))
        return NULL;
    if (op_settle(self))
        Py_RETURN_NONE;
    Op *real = op_new(peer->node, self->state.kind);
    if (!real ||
        !start_call(real, peer, name, tag, buffer, self->state.kind == &tell_kind, &options))
        return NULL;
    if (tow_op_resolve(self->state.op, real->state.op) == TOW_OK) {
        self->hold = real->hold;
        real->hold = (BufferHold){0};
        real->state.delivered = true;
    } else {
        op_abandon(real);
    }
    Py_DECREF(real);
    Py_RETURN_NONE;
}

static PyObject *call_fail(Op *self, PyObject *exception)
{
    if (op_settle(self))
        Py_RETURN_NONE;
    bool closed = PyErr_GivenExceptionMatches(exception, error_class(TOW_CLOSED));
    self->state.status = closed ? TOW_CLOSED : TOW_CONNECT_ERROR;
    self->state.outcome = Py_NewRef(exception);
    self->state.fallible = true; /* So that finalize() logs the failure of a tell too. */
    tow_op_cancel(self->state.op);
    Py_RETURN_NONE;
}

/* Dropping */

static void log_if_failed(Op *op)
{
    const OpState *state = &op->state;
    if (callbacks_stopped() || state->status == TOW_CANCELLED || state->status == TOW_CLOSED)
        return;
    PyObject *error = op_exception(op);
    if (error && error != Py_None)
        Py_SETREF(error, call_helper("towline._log", "emit", "(isO)", TOW_LOG_ERROR,
                                     "a call to an actor failed and nobody looked", error));
    if (!error)
        PyErr_WriteUnraisable((PyObject *)op);
    Py_XDECREF(error);
}

static void on_end(tow_op *ended UNUSED, void *op)
{
    op_settle(op);
    log_if_failed(op);
    Py_DECREF(op);
}

/* Only the reply tells whether the method failed. So a call that is dropped is kept alive until it
 * has ended, and its failure is logged then. */
static void finalize(Op *op)
{
    const OpState *state = &op->state;
    bool ended = state->op && op_settle(op);
    if (!state->op || !state->fallible || state->delivered || state->abandoned)
        return;
    PyObject *kind, *exception, *traceback;
    PyErr_Fetch(&kind, &exception, &traceback);
    if (ended)
        log_if_failed(op);
    else if (callbacks_add(state->op, on_end, op) == 0)
        Py_INCREF(op);
    PyErr_Restore(kind, exception, traceback);
}

static int traverse(ActorCall *self, visitproc visit, void *arg)
{
    Py_VISIT(self->connection);
    Py_VISIT(self->awaiter);
    Py_VISIT(self->loop);
    Py_VISIT(self->callback);
    Py_VISIT(self->context);
    return OpType.tp_traverse((PyObject *)self, visit, arg);
}

static void let_go(ActorCall *self)
{
    Py_CLEAR(self->connection);
    Py_CLEAR(self->serial);
    Py_CLEAR(self->awaiter);
    Py_CLEAR(self->loop);
    Py_CLEAR(self->callback);
    Py_CLEAR(self->context);
}

static int clear(ActorCall *self)
{
    let_go(self);
    return OpType.tp_clear((PyObject *)self);
}

static void dealloc(ActorCall *self)
{
    if (!self->op.state.delivered && PyObject_CallFinalizerFromDealloc((PyObject *)self) < 0)
        return;
    PyObject_GC_UnTrack(self);
    let_go(self);
    OpType.tp_dealloc((PyObject *)self);
}

/* As a coroutine */

/* The awaiter holds the call, so it is dropped when it has finished. */
static PyObject *step(ActorCall *self, const char *method, PyObject *arguments)
{
    if (!self->awaiter)
        self->awaiter = awaiter_new(&self->op);
    PyObject *function = self->awaiter ? PyObject_GetAttrString(self->awaiter, method) : NULL;
    PyObject *yielded = function ? PyObject_CallObject(function, arguments) : NULL;
    Py_XDECREF(function);
    if (!yielded)
        Py_CLEAR(self->awaiter);
    return yielded;
}

static PyObject *call_send(ActorCall *self, PyObject *arguments)
{
    return step(self, "send", arguments);
}

/* Unlike a coroutine, a call is running before its first step. So an exception that is thrown in
 * early must also wait until the call has ended. */
static PyObject *call_throw(ActorCall *self, PyObject *arguments)
{
    if (!self->awaiter && op_abandon(&self->op) && !op_settle(&self->op)) {
        Py_XDECREF(step(self, "__next__", NULL));
        PyErr_Clear();
    }
    return step(self, "throw", arguments);
}

static PyObject *call_close(ActorCall *self, PyObject *unused UNUSED)
{
    op_abandon(&self->op);
    PyObject *outcome = step(self, "close", NULL);
    Py_CLEAR(self->awaiter);
    return outcome;
}

/* As a future */

/* Every cancel of a call counts as one by asyncio, so that whoever awaits it gets a
 * CancelledError. */
static PyObject *call_cancel(Op *self, FAST_ARGUMENTS)
{
    if (nargs || kwnames)
        return future_cancel(self, args, nargs, kwnames);
    return future_cancel(self, (PyObject *[]){Py_None}, 1, NULL);
}

static PyMethodDef methods[] = {
    {"send", METHOD(call_send), METH_VARARGS, "send($self, /, *arguments)\n--\n\n"},
    {"throw", METHOD(call_throw), METH_VARARGS, "throw($self, /, *arguments)\n--\n\n"},
    {"close", METHOD(call_close), METH_NOARGS, NULL},
    {"cancel", METHOD(call_cancel), FAST_KEYWORDS, NULL},
    {"add_done_callback", METHOD(batch_add_done_callback), FAST_KEYWORDS, NULL},
    {"remove_done_callback", METHOD(batch_remove_done_callback), METH_O, NULL},
    {"_start", METHOD(call_start), METH_VARARGS,
     "_start($self, peer, name, tag, buffer, /)\n--\n\n"},
    {"_fail", METHOD(call_fail), METH_O, "_fail($self, exception, /)\n--\n\n"},
    {0},
};

static PyMemberDef members[] = {
    {"_connection", T_OBJECT_EX, offsetof(ActorCall, connection), READONLY, NULL},
    {"_serial", T_OBJECT_EX, offsetof(ActorCall, serial), READONLY, NULL},
    {0},
};

static PyGetSetDef attributes[] = {
    {"_asyncio_future_blocking", batch_get_blocking, op_set_blocking, NULL, NULL},
    {0},
};

PyTypeObject ActorCallType = {
    STATIC_TYPE,
    .tp_name = "towline._core._ActorCall",
    .tp_doc = "A call to an actor. It runs whether or not it is awaited.",
    .tp_basicsize = sizeof(ActorCall),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_dealloc = (destructor)dealloc,
    .tp_traverse = (traverseproc)traverse,
    .tp_finalize = (destructor)finalize,
    .tp_clear = (inquiry)clear,
    .tp_base = &OpType,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = attributes,
};

int actor_calls_init(PyObject *module)
{
    static PyMethodDef peer_methods[] = {
        {"_call_actor", METHOD(peer_call_actor), METH_FASTCALL,
         "_call_actor($self, name, tag, buffer, tell, connection, serial, /)\n--\n\n"},
        {0},
    };
    static PyMethodDef node_methods[] = {
        {"_queue_actor_call", METHOD(queue_actor_call), METH_FASTCALL,
         "_queue_actor_call($self, tell, connection, serial, /)\n--\n\n"},
        {0},
    };
    if (add_methods(&PeerType, peer_methods) < 0 || add_methods(&NodeType, node_methods) < 0)
        return -1;
    return PyModule_AddType(module, &ActorCallType);
}
