/* Taking calls and answering them. Running the handlers is left to towline._calls. */
#include "calls/calls.h"

#define SPIN_SECONDS 1e-3

static bool has_served; /* Until then, a wait need not import towline._calls. */

static PyObject *make_request(Op *op)
{
    return OP_RECV->result(op);
}

static const OpClass take_kind = {.name = "serve", .result = make_request};
static const OpClass reply_kind = {.name = "reply"};
static const OpClass watch_kind = {.name = "watch"};

static PyObject *node_serve(Node *self, FAST_ARGUMENTS)
{
    static const Signature signature = {"serve", 2, 2, {NAME_name, NAME_handler}};
    PyObject *values[MAX_PARAMETERS];
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0)
        return NULL;
    return call_helper("towline._calls", "serve", "(OOO)", self, values[0], values[1]);
}

static PyObject *node_start_serving(Node *self, PyObject *const *args, Py_ssize_t nargs)
{
    const char *name = check_count(nargs, 2) < 0 ? NULL : parse_call_name(args[0]);
    if (!name)
        return NULL;
    has_served = true;
    tow_status status =
        (args[1] == Py_True ? tow_node_serve_gpu_tails : tow_node_serve)(self->node, name);
    return status == TOW_OK ? Py_NewRef(Py_None) : raise_status(status);
}

static PyObject *node_stop_serving(Node *self, PyObject *name_value)
{
    const char *name = parse_call_name(name_value);
    if (!name)
        return NULL;
    tow_node_stop_serving(self->node, name);
    Py_RETURN_NONE;
}

static PyObject *node_take_call(Node *self, PyObject *name_value)
{
    const char *name = parse_call_name(name_value);
    Op *op = name ? op_new(self, &take_kind) : NULL;
    return op ? op_started(op, tow_node_take_call(self->node, name, NULL, &op->state.op)) : NULL;
}

static Op *as_take(PyObject *value)
{
    if (Py_IS_TYPE(value, &OpType) && ((Op *)value)->state.kind == &take_kind)
        return (Op *)value;
    return (Op *)PyErr_Format(PyExc_TypeError, "%R is not a take", value);
}

/* A caller that leaves before its reply is no fault of this side's, so that is not logged. */
static PyObject *reply(PyObject *module UNUSED, PyObject *const *args, Py_ssize_t nargs)
{
    Parts parts;
    Op *take = check_count(nargs, 2) < 0 ? NULL : as_take(args[0]);
    Op *op = take ? op_new(take->state.node, &reply_kind) : NULL;
    if (!op || hold_take(&op->hold, args[1], false, &parts) < 0) {
        Py_XDECREF(op);
        return NULL;
    }
    op->state.reported = true;
    tow_status status = tow_call_reply(take->state.op, parts.items, parts.count, &op->state.op);
    parts_free(&parts);
    PyObject *started = op_started(op, status);
    if (started && op_settle(op))
        Py_SETREF(started, Py_NewRef(Py_None));
    return started;
}

static PyObject *refuse(PyObject *module UNUSED, PyObject *arguments)
{
    PyObject *take;
    const char *why;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "Oy#", &take, &why, &size) || !as_take(take))
        return NULL;
    tow_status status = tow_call_refuse(((Op *)take)->state.op, why);
    return status == TOW_OK ? Py_NewRef(Py_None) : raise_status(status);
}

static PyObject *abandoned(PyObject *module UNUSED, PyObject *value)
{
    Op *take = as_take(value), *op = take ? op_new(take->state.node, &watch_kind) : NULL;
    if (!op)
        return NULL;
    tow_status status = tow_call_abandoned(take->state.op, &op->state.op);
    if (status != TOW_INVALID)
        return op_started(op, status);
    Py_DECREF(op);
    Py_RETURN_NONE;
}

static PyObject *request_of(PyObject *module UNUSED, PyObject *value)
{
    Op *take = as_take(value);
    if (take && take->state.status != TOW_OK)
        return PyErr_Format(PyExc_ValueError, "%R has taken no call", value);
    if (!take)
        return NULL;
    PyObject *request = object_of(take);
    Py_CLEAR(take->state.gpu_tail);
    return request;
}

/* Unlike a coroutine's send(), this raises no StopIteration, which costs a tenth of a call. */
static PyObject *first_step(PyObject *module UNUSED, PyObject *const *args, Py_ssize_t nargs)
{
    PyObject *value;
    if (check_count(nargs, 2) < 0 || PyContext_Enter(args[0]) < 0)
        return NULL;
    PySendResult how = PyIter_Send(args[1], Py_None, &value);
    if (PyContext_Exit(args[0]) < 0)
        Py_CLEAR(value);
    if (value)
        Py_SETREF(value, PyTuple_Pack(how == PYGEN_NEXT, value));
    return value;
}

static PyObject *spin(PyObject *module UNUSED, PyObject *value)
{
    Op *op = (Op *)value;
    if (!Py_IS_TYPE(value, &OpType))
        return PyErr_Format(PyExc_TypeError, "%R is not an op", value);
    if (!op_settle(op)) {
        WITHOUT_GIL(tow_op_spin(op->state.op, SPIN_SECONDS));
    }
    return PyBool_FromLong(op_settle(op));
}

// NOLINTNEXTLINE(misc-no-recursion): gathers nest to a bounded depth.
static bool waits_behind(const Op *op, const Op *take)
{
    if (!op->state.members)
        return tow_call_follows(op->state.op, take->state.op);
    /* One such member holds up a gather, but only all of them hold up first(). */
    bool decisive = op->state.kind == OP_GATHER;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(op->state.members); i++)
        if (waits_behind((Op *)PyTuple_GET_ITEM(op->state.members, i), take) == decisive)
            return decisive;
    return !decisive;
}

static PyObject *let_others_run(PyObject *module UNUSED, PyObject *unused UNUSED)
{
    callbacks_let_others_run();
    Py_RETURN_NONE;
}

static PyObject *follows(PyObject *module UNUSED, PyObject *arguments)
{
    PyObject *op, *take;
    if (!PyArg_ParseTuple(arguments, "O!O", &OpType, &op, &take) || !as_take(take))
        return NULL;
    return PyBool_FromLong(waits_behind((Op *)op, (Op *)take));
}

int serving_check_wait(Op *op)
{
    if (!has_served || callbacks_stopped())
        return 0;
    PyObject *checked = call_helper("towline._calls", "check_wait", "(O)", op);
    Py_XDECREF(checked);
    return checked ? 0 : -1;
}

PyMethodDef serving_methods[] = {
    {"serve", METHOD(node_serve), FAST_KEYWORDS,
     "serve($self, /, name, handler)\n--\n\n"
     "Answers peers' calls to `name` with handler(message), which gives a buffer or None.\n\n"
     "A plain handler runs on a callback thread, one call at a time, and may wait. An async one\n"
     "runs on the loop that calls this, many at a time. Serving lasts until the node is closed,\n"
     "or this is called with None as the handler."},
    {"_start_serving", METHOD(node_start_serving), METH_FASTCALL,
     "_start_serving($self, name, objects, /)\n--\n\nWith `objects`, only _request() reads calls."},
    {"_stop_serving", METHOD(node_stop_serving), METH_O, "_stop_serving($self, name, /)\n--\n\n"},
    {"_take_call", METHOD(node_take_call), METH_O, "_take_call($self, name, /)\n--\n\n"},
    {0},
};

PyMethodDef serving_functions[] = {
    {"_reply", METHOD(reply), METH_FASTCALL,
     "_reply($module, take, buffer, /)\n--\n\nGives an op, or None if the buffer is free already."},
    {"_refuse", refuse, METH_VARARGS, "_refuse($module, take, why, /)\n--\n\n"},
    {"_abandoned", abandoned, METH_O,
     "_abandoned($module, take, /)\n--\n\n"
     "Gives an op that succeeds if the caller gives up, or None if the call is answered."},
    {"_let_others_run", let_others_run, METH_NOARGS,
     "_let_others_run($module, /)\n--\n\nFor a callback that is about to block."},
    {"_follows", follows, METH_VARARGS,
     "_follows($module, op, take, /)\n--\n\n"
     "Whether the op is, or gathers, a pending call to the node and name of that take."},
    {"_request", request_of, METH_O,
     "_request($module, take, /)\n--\n\nLike _decode(), of the call's message."},
    {"_first_step", METHOD(first_step), METH_FASTCALL,
     "_first_step($module, context, coroutine, /)\n--\n\n"
     "Starts it there. Gives a tuple of what it yields, which is empty if it returns."},
    {"_spin", spin, METH_O,
     "_spin($module, op, /)\n--\n\nWaits while that pays, and gives whether the op has ended."},
    {0},
};
