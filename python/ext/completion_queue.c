/* towline.CompletionQueue: finding the ops that have ended without looking at the others. */
#include "ext.h"

typedef struct CompletionQueue {
    PyObject ob_base;
    tow_queue *queue;
    PyObject *ops; /* The set of ops not yet taken. The contexts in `queue` borrow from it. */
} CompletionQueue;

/* The list that take() is filling. The GIL guards it, and no Python code runs meanwhile. */
static PyObject *taken;

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *no_names[] = {NULL};
    if (!PyArg_ParseTupleAndKeywords(args, keywords, ":CompletionQueue", no_names))
        return NULL;
    CompletionQueue *self = (CompletionQueue *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    tow_status status = tow_queue_create(&self->queue);
    self->ops = status == TOW_OK ? PySet_New(NULL) : raise_status(status);
    if (!self->ops)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int traverse(CompletionQueue *self, visitproc visit, void *arg)
{
    Py_VISIT(self->ops);
    return 0;
}

static void dealloc(CompletionQueue *self)
{
    PyObject_GC_UnTrack(self);
    tow_queue_destroy(self->queue);
    Py_XDECREF(self->ops);
    PyObject_GC_Del(self);
}

static void collect(tow_op *ended UNUSED, void *op)
{
    if (!PyErr_Occurred())
        PyList_Append(taken, op);
}

static PyObject *add(CompletionQueue *self, PyObject *op)
{
    if (!Py_IS_TYPE(op, &OpType))
        return PyErr_Format(PyExc_TypeError, "add() takes an op, not %s", Py_TYPE(op)->tp_name);
    if (((Op *)op)->state.fork_count != fork_count)
        return PyErr_Format(error_class(TOW_CLOSED), INHERITED_TEXT);
    if (PySet_Contains(self->ops, op))
        Py_RETURN_NONE;
    if (PySet_Add(self->ops, op) < 0)
        return NULL;
    tow_status status = tow_op_on_done(((Op *)op)->state.op, self->queue, collect, op);
    if (status == TOW_OK)
        Py_RETURN_NONE;
    PySet_Discard(self->ops, op);
    return raise_status(status);
}

static PyObject *take(CompletionQueue *self, PyObject *unused UNUSED)
{
    PyObject *ops = PyList_New(0);
    if (!ops)
        return NULL;
    taken = ops;
    tow_queue_run(self->queue);
    if (PyErr_Occurred())
        Py_CLEAR(ops);
    for (Py_ssize_t i = 0; ops && i < PyList_GET_SIZE(ops); i++)
        PySet_Discard(self->ops, PyList_GET_ITEM(ops, i));
    return ops;
}

static PyObject *get_fileno(CompletionQueue *self, PyObject *unused UNUSED)
{
    return PyLong_FromLong(tow_queue_fd(self->queue));
}

static PyMethodDef methods[] = {
    {"add", METHOD(add), METH_O,
     "add($self, op, /)\n--\n\n"
     "Keeps the op, for take() to give once it has ended. A repeat before then does nothing."},
    {"take", METHOD(take), METH_NOARGS,
     "take($self, /)\n--\n\n"
     "Removes and lists the ops that have ended, in the order of their ends. Does not wait."},
    {"fileno", METHOD(get_fileno), METH_NOARGS,
     "fileno($self, /)\n--\n\nA descriptor that is readable while take() has ops to give."},
    {0},
};

PyTypeObject CompletionQueueType = {
    STATIC_TYPE,
    .tp_name = "towline.CompletionQueue",
    .tp_doc = "CompletionQueue()\n--\n\n"
              "Collects ops of any nodes as they end, at the same cost however many are pending.",
    .tp_basicsize = sizeof(CompletionQueue),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_dealloc = (destructor)dealloc,
    .tp_traverse = (traverseproc)traverse,
    .tp_methods = methods,
};
