/* node.allocate(), and the object that owns such memory. */
#include "regions.h"

typedef struct Allocation {
    PyObject ob_base;
    void *data;
    size_t size;
} Allocation;

static int parse_size(PyObject *value, uint64_t *size)
{
    const char *text;
    if (!PyUnicode_Check(value))
        return parse_u64(value, "size", size);
    if (!PyArg_Parse(value, "s", &text))
        return -1;
    tow_status status = tow_parse_size(text, size);
    if (status != TOW_OK)
        raise_status(status);
    return status == TOW_OK ? 0 : -1;
}

PyObject *node_allocate(Node *node UNUSED, FAST_ARGUMENTS)
{
    static const Signature signature = {"allocate", 1, 1, {NAME_size}};
    PyObject *values[MAX_PARAMETERS];
    uint64_t size = 0;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_size(values[0], &size) < 0)
        return NULL;
    Allocation *self = PyObject_New(Allocation, &AllocationType);
    if (!self)
        return NULL;
    self->data = NULL;
    self->size = size;
    tow_status status;
    WITHOUT_GIL(status = tow_allocate(size, &self->data));
    PyObject *view =
        status == TOW_OK ? PyMemoryView_FromObject((PyObject *)self) : raise_status(status);
    Py_DECREF(self);
    return view;
}

static int get_buffer(Allocation *self, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, (PyObject *)self, self->data, (Py_ssize_t)self->size, 0, flags);
}

static void dealloc(Allocation *self)
{
    WITHOUT_GIL(tow_deallocate(self->data));
    PyObject_Free(self);
}

static PyBufferProcs buffer_methods = {.bf_getbuffer = (getbufferproc)get_buffer};

PyTypeObject AllocationType = {
    STATIC_TYPE,
    .tp_name = "towline._core._Allocation",
    .tp_basicsize = sizeof(Allocation),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)dealloc,
    .tp_as_buffer = &buffer_methods,
};
