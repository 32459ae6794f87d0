/* A call to an actor: an op whose result is what the method returned, or whose exception is what it
 * raised. towline.actors._wire describes the reply.
 *
 * To asyncio it is a coroutine, so that create_task() takes it. It is a future too, so that
 * gather() makes no task for it, which would cost more than the call. */
#include "calls/calls.h"

#include <stddef.h>
#include <structmember.h>

enum { LEVEL_ERROR = 40, CALLS_PER_POLL = 32 };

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

static const OpClass call_kind = {.name = "call", .result = make_outcome};
static const OpClass tell_kind = {.name = "tell"};

/* A thread that only makes calls would leave their replies to the background thread, and each of
 * those would wake it, at a greater cost than the call's. */
static void keep_up(Op *call)
{
    static unsigned calls;
    if (++calls % CALLS_PER_POLL)
        return;
    turn_note_spin(call);
    WITHOUT_GIL(tow_op_poll(call->state.op));
}

static PyObject *peer_call_actor(Peer *peer, PyObject *const *args, Py_ssize_t nargs)
{
    uint64_t tag = 0;
    if (check_count(nargs, 6) < 0 || parse_u64(args[1], "tag", &tag) < 0)
        return NULL;
    bool tell = args[3] == Py_True;
    ActorCall *self = PyObject_GC_New(ActorCall, &ActorCallType);
    if (!self)
        return NULL;
    op_init(&self->op, peer->node, tell ? &tell_kind : &call_kind);
    self->op.state.fallible = !tell;
    self->op.state.finalized = true; /* Its memory is not an Op's to reuse. */
    self->connection = Py_NewRef(args[4]);
    self->serial = Py_NewRef(args[5]);
    self->awaiter = self->loop = self->callback = self->context = NULL;
    self->wasted = 0;
    PyObject *started = start_call(&self->op, peer, args[0], tag, args[2], tell, NULL);
    if (started && !tell)
        keep_up(&self->op);
    return started;
}

/* Dropping */

static void log_if_failed(Op *op)
{
    const OpState *state = &op->state;
    if (callbacks_stopped() || state->status == TOW_CANCELLED || state->status == TOW_CLOSED)
        return;
    PyObject *error = op_exception(op);
    if (error && error != Py_None)
        Py_SETREF(error, call_helper("towline._log", "emit", "(isO)", LEVEL_ERROR,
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

/* Only the reply tells whether the method failed, so a call lives on until that has come. */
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

/* Unlike a coroutine, it has begun before its first step, so it too must first be ended. */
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

/* Every cancel is asyncio's, so that whoever awaits the call gets a CancelledError. */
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
    {"done", METHOD(op_done), METH_NOARGS, NULL},
    {"result", METHOD(op_result_now), METH_NOARGS, NULL},
    {"exception", METHOD(op_exception_now), METH_NOARGS, NULL},
    {"cancel", METHOD(call_cancel), FAST_KEYWORDS, NULL},
    {"cancelled", METHOD(future_cancelled), METH_NOARGS, NULL},
    {"get_loop", METHOD(future_get_loop), METH_NOARGS, NULL},
    {"add_done_callback", METHOD(batch_add_done_callback), FAST_KEYWORDS, NULL},
    {"remove_done_callback", METHOD(batch_remove_done_callback), METH_O, NULL},
    {"_make_cancelled_error", METHOD(future_make_cancelled_error), METH_NOARGS, NULL},
    {"_wait", METHOD(op_wait), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_connection", T_OBJECT_EX, offsetof(ActorCall, connection), READONLY, NULL},
    {"_serial", T_OBJECT_EX, offsetof(ActorCall, serial), READONLY, NULL},
    {0},
};

static PyAsyncMethods async_methods = {.am_await = (unaryfunc)awaiter_new};

PyTypeObject ActorCallType = {
    STATIC_TYPE,
    .tp_name = "towline._core._ActorCall",
    .tp_doc = "A call to an actor. It runs whether or not it is awaited.",
    .tp_basicsize = sizeof(ActorCall),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_weaklistoffset = offsetof(Op, state.weak_references),
    .tp_dealloc = (destructor)dealloc,
    .tp_traverse = (traverseproc)traverse,
    .tp_finalize = (destructor)finalize,
    .tp_clear = (inquiry)clear,
    .tp_as_async = &async_methods,
    .tp_methods = methods,
    .tp_members = members,
};

int actor_calls_init(PyObject *module)
{
    static PyMethodDef peer_methods[] = {
        {"_call_actor", METHOD(peer_call_actor), METH_FASTCALL,
         "_call_actor($self, name, tag, buffer, tell, connection, serial, /)\n--\n\n"},
        {0},
    };
    ActorCallType.tp_getset = OpType.tp_getset;
    return add_methods(&PeerType, peer_methods) < 0 ? -1 : PyModule_AddType(module, &ActorCallType);
}
