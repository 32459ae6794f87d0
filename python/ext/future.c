/* What asyncio asks of a future. */
#include "ext.h"

PyObject *running_loop(void)
{
    static PyObject *get;
    if (!get)
        get = helper("asyncio", "_get_running_loop");
    return get ? PyObject_CallNoArgs(get) : NULL;
}

int loop_call_soon(PyObject *loop, PyObject *function, PyObject *argument, PyObject *context)
{
    static PyObject *keywords;
    if (!keywords)
        keywords = PyTuple_Pack(1, names[NAME_context]);
    PyObject *arguments[] = {loop, function, argument, context};
    PyObject *handle =
        keywords ? PyObject_VectorcallMethod(names[NAME_call_soon], arguments, 3, keywords) : NULL;
    Py_XDECREF(handle);
    return handle ? 0 : -1;
}

/* A task or asyncio.gather() that cancels an op passes a message, even if that is None.
 * asyncio.wait_for() passes none, like the program. But it first adds a callback of its own, so the
 * op notes the task that did: that task runs none of the program's code before the op has ended. */
static int note_wait_for(Op *op, PyObject *callback)
{
    if (PyFunction_Check(callback) || PyMethod_Check(callback))
        return 0;
    PyObject *task = call_helper("towline._asyncio", "task_in_wait_for", "(O)", callback);
    if (task && task != Py_None)
        op->state.wait_for_task = task;
    Py_XDECREF(task);
    return task ? 0 : -1;
}

static int called_by_wait_for(const Op *op)
{
    if (!op->state.wait_for_task)
        return 0;
    PyObject *task = call_helper("towline._asyncio", "running_task", "()");
    int same = task ? task == op->state.wait_for_task : -1;
    Py_XDECREF(task);
    return same;
}

/* Cancels on behalf of asyncio. If this returns True, the awaiter must raise CancelledError. */
static PyObject *interrupt(Op *op, PyObject *message)
{
    if (!op_abandon(op))
        Py_RETURN_FALSE;
    op->state.interrupts++;
    Py_XSETREF(op->state.cancel_message, Py_XNewRef(message));
    Py_RETURN_TRUE;
}

PyObject *future_cancel(Op *op, FAST_ARGUMENTS)
{
    static const Signature signature = {"cancel", 0, 1, {NAME_msg}};
    PyObject *values[MAX_PARAMETERS];
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0)
        return NULL;
    int by_asyncio = values[0] ? 1 : called_by_wait_for(op);
    if (by_asyncio)
        return by_asyncio < 0 ? NULL : interrupt(op, values[0]);
    if (op_settle(op))
        Py_RETURN_FALSE;
    tow_op_cancel(op->state.op);
    Py_RETURN_TRUE;
}

PyObject *future_cancelled(Op *op, PyObject *unused UNUSED)
{
    return PyBool_FromLong(op_settle(op) && op->state.status == TOW_CANCELLED &&
                           op->state.interrupts > 0);
}

PyObject *future_make_cancelled_error(Op *op, PyObject *unused UNUSED)
{
    PyObject *message = op->state.cancel_message;
    if (!message || message == Py_None)
        return call_helper("asyncio", "CancelledError", "()");
    return call_helper("asyncio", "CancelledError", "(O)", message);
}

/* The running loop, or else the one that asked for the op before it began to run, or None. */
static PyObject *known_loop(Op *op)
{
    PyObject *loop = running_loop();
    if (loop == Py_None && op->state.idle_loop)
        Py_SETREF(loop, Py_NewRef(op->state.idle_loop));
    return loop;
}

PyObject *future_get_loop(Op *op, PyObject *unused UNUSED)
{
    PyObject *loop = running_loop();
    if (loop != Py_None)
        return loop;
    Py_SETREF(loop, call_helper("asyncio", "get_event_loop", "()"));
    if (loop)
        Py_XSETREF(op->state.idle_loop, Py_NewRef(loop));
    return loop;
}

static int call_when_done(Op *op, PyObject *function, PyObject *context)
{
    PyObject *loop = known_loop(op);
    if (loop == Py_None)
        Py_SETREF(loop, future_get_loop(op, NULL));
    if (!loop)
        return -1;
    /* Callbacks run in the order in which they were added, so none passes one in the watcher. */
    bool at_once = op_settle(op) && !watcher_has(loop, op);
    int outcome = at_once ? loop_call_soon(loop, function, (PyObject *)op, context)
                          : watcher_add(loop, op, function, context);
    Py_DECREF(loop);
    return outcome;
}

PyObject *future_add_done_callback(Op *op, FAST_ARGUMENTS)
{
    static const Signature signature = {"add_done_callback", 1, 1, {NAME_fn, NAME_context}};
    PyObject *values[MAX_PARAMETERS];
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0)
        return NULL;
    bool given = values[1] && values[1] != Py_None;
    if (!PyCallable_Check(values[0]) || (given && !PyContext_CheckExact(values[1])))
        return PyErr_Format(PyExc_TypeError, "add_done_callback() needs a function of the op, and "
                                             "a contextvars.Context or None");
    if (!given && note_wait_for(op, values[0]) < 0)
        return NULL;
    PyObject *context = given ? Py_NewRef(values[1]) : PyContext_CopyCurrent();
    int outcome = context ? call_when_done(op, values[0], context) : -1;
    Py_XDECREF(context);
    return outcome < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *future_remove_done_callback(Op *op, PyObject *function)
{
    PyObject *loop = known_loop(op);
    Py_ssize_t removed = loop ? watcher_remove(loop, op, function) : -1;
    Py_XDECREF(loop);
    return removed < 0 ? NULL : PyLong_FromSsize_t(removed);
}
