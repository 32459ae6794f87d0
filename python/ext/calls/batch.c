/* The done-callbacks of actor calls, as asyncio.gather() adds them.
 *
 * A batch is the list of calls that got their first callback in one iteration of the loop. While
 * replies come quickly, the loop's thread spins for them: a wake-up for each would cost more than
 * the call, and would make the background thread compete with the loop. Once the spins that found
 * nothing have taken longer than the remaining wake-ups would, the rest go to the loop's watcher
 * like any op. */
#include "calls/calls.h"

#define WATCH_SECONDS 5e-6 /* About the cost of a wake-up through the watcher. */
#define SPIN_SECONDS 1e-3

/* The batch that has not begun to run, and its loop. The loop's handle holds it too. */
static PyObject *open_batch, *open_loop;
static const PyThreadState *open_thread; /* The thread that scheduled it. Only compared. */
static unsigned open_fork_count;

static int schedule(PyObject *loop, PyObject *batch);

static int leave_to_watcher(ActorCall *call)
{
    static PyObject *keywords;
    PyObject *arguments[] = {call->callback, call->context};
    if (!call->callback)
        return 0;
    if (!keywords)
        keywords = PyTuple_Pack(1, names[NAME_context]);
    call->callback = call->context = NULL;
    PyObject *added = keywords ? future_add_done_callback(&call->op, arguments, 1, keywords) : NULL;
    Py_DECREF(arguments[0]);
    Py_DECREF(arguments[1]);
    Py_XDECREF(added);
    return added ? 0 : -1;
}

static int call_back(ActorCall *call)
{
    PyObject *function = call->callback, *context = call->context, *result = NULL;
    call->callback = call->context = NULL;
    if (PyContext_Enter(context) == 0) {
        result = PyObject_CallOneArg(function, (PyObject *)call);
        if (PyContext_Exit(context) < 0)
            Py_CLEAR(result);
    }
    Py_DECREF(function);
    Py_DECREF(context);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Handles calls until the time slice ends, and counts them in `done`. */
static int run_batch(PyObject *batch, Py_ssize_t *done, double *wasted)
{
    for (double left = 1; left > 0 && *done < PyList_GET_SIZE(batch);) {
        ActorCall *call = (ActorCall *)PyList_GET_ITEM(batch, *done);
        double start = clock_now();
        bool spin_too_costly = *wasted > WATCH_SECONDS * (double)(PyList_GET_SIZE(batch) - *done);
        if (time_slice_left(start, &left) < 0)
            return -1;
        bool ended = op_settle(&call->op);
        if (call->callback && !ended && !spin_too_costly) {
            time_slice_note_spin(&call->op);
            WITHOUT_GIL(tow_op_spin(call->op.state.op, SPIN_SECONDS));
            if (!op_settle(&call->op))
                *wasted += clock_now() - start;
            continue;
        }
        ++*done;
        if (call->callback && (ended ? call_back(call) : leave_to_watcher(call)) < 0)
            return -1;
    }
    return 0;
}

static int reschedule_rest(PyObject *batch, Py_ssize_t done, double wasted)
{
    if (PyList_SetSlice(batch, 0, done, NULL) < 0)
        return -1;
    if (PyList_GET_SIZE(batch) == 0)
        return 0;
    ((ActorCall *)PyList_GET_ITEM(batch, 0))->wasted = wasted;
    time_slice_yield();
    PyObject *loop = running_loop();
    int outcome = loop ? schedule(loop, batch) : -1;
    Py_XDECREF(loop);
    return outcome;
}

/* What a callback raises goes to the loop, and the others run in its next round. */
static PyObject *run(PyObject *self UNUSED, PyObject *batch)
{
    Py_ssize_t done = 0;
    double wasted = ((ActorCall *)PyList_GET_ITEM(batch, 0))->wasted;
    if (batch == open_batch) {
        open_batch = NULL;
        Py_DECREF(batch);
        Py_CLEAR(open_loop);
    }
    time_slice_resume(0);
    PyObject *failure = run_batch(batch, &done, &wasted) < 0 ? take_exception() : NULL;
    if (reschedule_rest(batch, done, wasted) < 0) {
        Py_XDECREF(failure);
        return NULL;
    }
    return failure ? raise_object(failure) : Py_NewRef(Py_None);
}

static int schedule(PyObject *loop, PyObject *batch)
{
    static PyMethodDef definition = {"towline_calls_ended", run, METH_O, NULL};
    static PyObject *function;
    if (!function)
        function = PyCFunction_New(&definition, NULL);
    return function ? loop_call_soon(loop, function, batch, Py_None) : -1;
}

static int join(PyObject *loop, ActorCall *call)
{
    if (loop == open_loop)
        return PyList_Append(open_batch, (PyObject *)call);
    PyObject *batch = Py_BuildValue("[O]", call);
    if (!batch || schedule(loop, batch) < 0) {
        Py_XDECREF(batch);
        return -1;
    }
    /* Releasing the previous batch may run any code, so that is done last. */
    PyObject *last_batch = open_batch, *last_loop = open_loop;
    open_batch = batch;
    open_loop = Py_NewRef(loop);
    open_thread = PyThreadState_Get();
    open_fork_count = fork_count;
    Py_XDECREF(last_batch);
    Py_XDECREF(last_loop);
    return 0;
}

/* Only a call's first callback joins a batch. A task's callback, known by its `context`, does not:
 * the task has spun already. A later callback must run after the first, and may belong to another
 * loop. */
PyObject *batch_add_done_callback(ActorCall *call, FAST_ARGUMENTS)
{
    PyObject *loop = running_loop();
    if (!loop)
        return NULL;
    bool joins = !call->loop && loop != Py_None && !kwnames && nargs == 1;
    if (call->loop == loop && leave_to_watcher(call) < 0) {
        Py_DECREF(loop);
        return NULL;
    }
    if (call->loop)
        Py_DECREF(loop);
    else
        call->loop = loop;
    if (!joins)
        return future_add_done_callback(&call->op, args, nargs, kwnames);
    PyObject *context = PyContext_CopyCurrent();
    if (!context || join(call->loop, call) < 0) {
        Py_XDECREF(context);
        return NULL;
    }
    call->callback = Py_NewRef(args[0]);
    call->context = context;
    Py_RETURN_NONE;
}

/* asyncio.gather() asks this of each call, and on Python 3.11 running_loop() costs a system call.
 * A loop that has yet to run the batch which this thread gave it can be asked more cheaply. */
PyObject *batch_get_blocking(PyObject *call, void *closure)
{
    if (open_loop && open_thread == PyThreadState_Get() && open_fork_count == fork_count) {
        PyObject *running = PyObject_CallMethodNoArgs(open_loop, names[NAME_is_running]);
        if (running != Py_False)
            return running;
        Py_DECREF(running);
    }
    return op_get_blocking(call, closure);
}

PyObject *batch_remove_done_callback(ActorCall *call, PyObject *function)
{
    PyObject *callback = Py_XNewRef(call->callback);
    int same = callback ? PyObject_RichCompareBool(callback, function, Py_EQ) : 0;
    Py_XDECREF(callback);
    if (same <= 0)
        return same < 0 ? NULL : future_remove_done_callback(&call->op, function);
    Py_CLEAR(call->callback);
    Py_CLEAR(call->context);
    return PyLong_FromLong(1);
}
