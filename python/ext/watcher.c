/* Waking an event loop when ops end.
 *
 * Each loop that parks an op gets one watcher, with a queue whose descriptor the loop reads. Only
 * that reader holds the watcher, so closing the loop frees it, and lets go of all that waited. */
#include "ext.h"

typedef struct Watcher {
    PyObject ob_base;
    PyObject *loop;
    tow_queue *queue;
    /* From the address of each library op that the queue watches, to a list of (function, op,
     * context). An empty list stays, so that the op is never given to the queue twice. */
    PyObject *waiting;
    PyObject *first_call; /* While the queue runs. */
    struct Watcher *next;
} Watcher;

static Watcher *watchers;

static Watcher *find(const PyObject *loop)
{
    Watcher *watcher = watchers;
    while (watcher && watcher->loop != loop)
        watcher = watcher->next;
    return watcher;
}

bool watchers_are_waiting(void)
{
    for (const Watcher *watcher = watchers; watcher; watcher = watcher->next)
        if (PyDict_GET_SIZE(watcher->waiting) > 0)
            return true;
    return false;
}

static int schedule(Watcher *self, PyObject *call)
{
    PyObject *op = PyTuple_GET_ITEM(call, 1);
    op_settle((Op *)op);
    if (self->first_call)
        return loop_call_soon(self->loop, PyTuple_GET_ITEM(call, 0), op, PyTuple_GET_ITEM(call, 2));
    self->first_call = Py_NewRef(call);
    return 0;
}

static void on_end(tow_op *op, void *context)
{
    Watcher *self = context;
    PyObject *key = PyLong_FromVoidPtr(op);
    PyObject *calls = key ? Py_XNewRef(PyDict_GetItem(self->waiting, key)) : NULL;
    if (!key || (calls && PyDict_DelItem(self->waiting, key) < 0))
        PyErr_WriteUnraisable(self->loop);
    for (Py_ssize_t i = 0; calls && i < PyList_GET_SIZE(calls); i++)
        if (schedule(self, PyList_GET_ITEM(calls, i)) < 0)
            PyErr_WriteUnraisable(self->loop);
    Py_XDECREF(calls);
    Py_XDECREF(key);
}

/* The first call is made here, which saves a round of the loop. It is made last, so that what it
 * raises can go to the loop without losing the others. */
static PyObject *on_readable(Watcher *self, PyObject *unused UNUSED)
{
    tow_queue_run(self->queue);
    PyObject *call = self->first_call, *result = NULL;
    if (!call)
        Py_RETURN_NONE;
    self->first_call = NULL;
    PyObject *context = PyTuple_GET_ITEM(call, 2);
    if (PyContext_Enter(context) == 0) {
        result = PyObject_CallOneArg(PyTuple_GET_ITEM(call, 0), PyTuple_GET_ITEM(call, 1));
        if (PyContext_Exit(context) < 0)
            Py_CLEAR(result);
    }
    Py_DECREF(call);
    return result;
}

/* Returns the reader, which holds the new watcher. */
static PyObject *make_reader(PyObject *loop, tow_queue *queue)
{
    static PyMethodDef definition = {"towline_ops_ended", METHOD(on_readable), METH_NOARGS, NULL};
    Watcher *self = (Watcher *)PyType_GenericAlloc(&WatcherType, 0);
    if (!self) {
        tow_queue_destroy(queue);
        return NULL;
    }
    self->queue = queue;
    self->loop = Py_NewRef(loop);
    self->waiting = PyDict_New();
    PyObject *reader = self->waiting ? PyCFunction_New(&definition, (PyObject *)self) : NULL;
    if (reader) {
        self->next = watchers;
        watchers = self;
    }
    Py_DECREF(self);
    return reader;
}

static Watcher *attach(PyObject *loop)
{
    tow_queue *queue;
    tow_status status = tow_queue_create(&queue);
    if (status != TOW_OK)
        return (Watcher *)raise_status(status);
    PyObject *reader = make_reader(loop, queue);
    if (!reader)
        return NULL;
    PyObject *added =
        call_helper("towline._asyncio", "add_reader", "(OiO)", loop, tow_queue_fd(queue), reader);
    Watcher *self = added ? (Watcher *)Py_NewRef(PyCFunction_GET_SELF(reader)) : NULL;
    Py_XDECREF(added);
    Py_DECREF(reader);
    return self;
}

int watcher_prepare(PyObject *loop)
{
    if (find(loop))
        return 0;
    Watcher *self = attach(loop);
    Py_XDECREF(self);
    return self ? 0 : -1;
}

/* Borrowed. */
static PyObject *calls_for(Watcher *self, Op *op, PyObject *key)
{
    PyObject *calls = PyDict_GetItem(self->waiting, key);
    if (calls)
        return calls;
    calls = PyList_New(0);
    int stored = calls ? PyDict_SetItem(self->waiting, key, calls) : -1;
    Py_XDECREF(calls);
    if (stored < 0)
        return NULL;
    tow_status status = tow_op_on_done(op->state.op, self->queue, on_end, self);
    if (status == TOW_OK)
        return calls;
    PyDict_DelItem(self->waiting, key);
    return raise_status(status);
}

int watcher_add(PyObject *loop, Op *op, PyObject *function, PyObject *context)
{
    Watcher *self = (Watcher *)Py_XNewRef(find(loop));
    if (!self)
        self = attach(loop);
    PyObject *key = self ? PyLong_FromVoidPtr(op->state.op) : NULL;
    PyObject *call = key ? PyTuple_Pack(3, function, op, context) : NULL;
    PyObject *calls = call ? calls_for(self, op, key) : NULL;
    int outcome = calls ? PyList_Append(calls, call) : -1;
    Py_XDECREF(call);
    Py_XDECREF(key);
    Py_XDECREF(self);
    return outcome;
}

static Py_ssize_t remove_calls(PyObject *calls, PyObject *function)
{
    Py_ssize_t removed = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(calls);) {
        PyObject *call = Py_NewRef(PyList_GET_ITEM(calls, i));
        int same = PyObject_RichCompareBool(PyTuple_GET_ITEM(call, 0), function, Py_EQ);
        Py_DECREF(call);
        if (same < 0 || (same && PySequence_DelItem(calls, i) < 0))
            return -1;
        removed += same;
        i += !same;
    }
    return removed;
}

/* The list of the op's calls on that loop, borrowed. NULL if it has none, or with an exception. */
static PyObject *find_calls(PyObject *loop, Op *op)
{
    const Watcher *self = find(loop);
    PyObject *key =
        self && PyDict_GET_SIZE(self->waiting) ? PyLong_FromVoidPtr(op->state.op) : NULL;
    PyObject *calls = key ? PyDict_GetItem(self->waiting, key) : NULL;
    Py_XDECREF(key);
    return calls;
}

bool watcher_has(PyObject *loop, Op *op)
{
    PyObject *calls = find_calls(loop, op);
    if (!calls)
        PyErr_Clear();
    return calls && PyList_GET_SIZE(calls) > 0;
}

Py_ssize_t watcher_remove(PyObject *loop, Op *op, PyObject *function)
{
    PyObject *calls = Py_XNewRef(find_calls(loop, op));
    Py_ssize_t removed = calls ? remove_calls(calls, function) : PyErr_Occurred() ? -1 : 0;
    Py_XDECREF(calls);
    return removed;
}

PyObject *watcher_list(PyObject *module UNUSED, PyObject *loop)
{
    const Watcher *self = find(loop);
    return self ? PyDict_Values(self->waiting) : PyList_New(0);
}

static int watcher_traverse(Watcher *self, visitproc visit, void *arg)
{
    Py_VISIT(self->loop);
    Py_VISIT(self->waiting);
    return 0;
}

static void watcher_dealloc(Watcher *self)
{
    PyObject_GC_UnTrack(self);
    Watcher **link = &watchers;
    while (*link && *link != self)
        link = &(*link)->next;
    if (*link)
        *link = self->next;
    tow_queue_destroy(self->queue);
    Py_XDECREF(self->waiting);
    Py_DECREF(self->loop);
    PyObject_GC_Del(self);
}

PyTypeObject WatcherType = {
    STATIC_TYPE,
    .tp_name = "towline._core._Watcher",
    .tp_basicsize = sizeof(Watcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_dealloc = (destructor)watcher_dealloc,
    .tp_traverse = (traverseproc)watcher_traverse,
};
