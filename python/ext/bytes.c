/* The bytes of any buffer, for code that has to touch them itself. */
#include "ext.h"

#include <time.h>

typedef struct Bytes {
    PyObject ob_base;
    BufferHold hold;
    tow_buffer whole;
} Bytes;

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords UNUSED)
{
    PyObject *buffer;
    Parts parts;
    if (!PyArg_ParseTuple(args, "O", &buffer))
        return NULL;
    if (PyList_Check(buffer) || PyTuple_Check(buffer))
        return PyErr_Format(PyExc_TypeError, "a list of buffers must be flat: join its lists");
    Bytes *self = (Bytes *)PyType_GenericAlloc(type, 0);
    if (!self || hold_take(&self->hold, buffer, false, &parts) < 0) {
        Py_XDECREF(self);
        return NULL;
    }
    self->whole = parts.one;
    return (PyObject *)self;
}

static void dealloc(Bytes *self)
{
    hold_release(&self->hold);
    PyObject_Free(self);
}

static int copy(tow_buffer buffer, void *host, bool to_gpu)
{
    tow_status status;
    for (;;) {
        WITHOUT_GIL(status = tow_cuda_copy(buffer, host, to_gpu));
        if (status != TOW_PENDING)
            break;
        WITHOUT_GIL(nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL));
        if (PyErr_CheckSignals() < 0)
            return -1;
    }
    if (status != TOW_OK)
        raise_status(status);
    return status == TOW_OK ? 0 : -1;
}

PyObject *bytes_from_gpu(tow_buffer buffer)
{
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)buffer.size);
    if (bytes && copy(buffer, PyBytes_AS_STRING(bytes), false) < 0)
        Py_CLEAR(bytes);
    return bytes;
}

/* Like a slice, the result is cut off at the buffer's end. */
static tow_buffer cut(const Bytes *self, Py_ssize_t start, Py_ssize_t size)
{
    tow_buffer part = self->whole;
    size_t skip = Py_MIN((size_t)start, part.size);
    part.data = skip ? (char *)part.data + skip : part.data;
    part.size = Py_MIN((size_t)size, part.size - skip);
    return part;
}

static PyObject *fetch(Bytes *self, PyObject *args)
{
    Py_ssize_t start, size;
    if (!PyArg_ParseTuple(args, "nn", &start, &size))
        return NULL;
    return bytes_from_gpu(cut(self, start, size));
}

static PyObject *fetch_into(Bytes *self, PyObject *args)
{
    Py_ssize_t start;
    Py_buffer into;
    if (!PyArg_ParseTuple(args, "nw*", &start, &into))
        return NULL;
    int outcome = copy(cut(self, start, into.len), into.buf, false);
    PyBuffer_Release(&into);
    return outcome < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *store(Bytes *self, PyObject *args)
{
    Py_ssize_t start;
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "ny*", &start, &data))
        return NULL;
    int outcome = copy(cut(self, start, data.len), data.buf, true);
    PyBuffer_Release(&data);
    return outcome < 0 ? NULL : Py_NewRef(Py_None);
}

static int get_buffer(Bytes *self, Py_buffer *view, int flags)
{
    static char nothing;
    if (self->whole.memory != TOW_MEMORY_HOST) {
        view->obj = NULL;
        PyErr_SetString(PyExc_BufferError, "these bytes are on a GPU: fetch them");
        return -1;
    }
    return PyBuffer_FillInfo(view, (PyObject *)self, self->whole.size ? self->whole.data : &nothing,
                             (Py_ssize_t)self->whole.size, true, flags);
}

static PyObject *get_size(Bytes *self, void *closure UNUSED)
{
    return PyLong_FromSize_t(self->whole.size);
}

static PyObject *get_on_gpu(Bytes *self, void *closure UNUSED)
{
    return PyBool_FromLong(self->whole.memory == TOW_MEMORY_CUDA);
}

static PyMethodDef methods[] = {
    {"fetch", METHOD(fetch), METH_VARARGS, "fetch($self, start, size, /)\n--\n\n"},
    {"fetch_into", METHOD(fetch_into), METH_VARARGS, "fetch_into($self, start, into, /)\n--\n\n"},
    {"store", METHOD(store), METH_VARARGS, "store($self, start, data, /)\n--\n\n"},
    {0},
};

static PyGetSetDef attributes[] = {
    {"nbytes", (getter)get_size, NULL, NULL, NULL},
    {"on_gpu", (getter)get_on_gpu, NULL, NULL, NULL},
    {0},
};

PyTypeObject BytesType = {
    STATIC_TYPE,
    .tp_name = "towline._core._Bytes",
    .tp_doc = "_Bytes(buffer, /)\n--\n\n"
              "Host memory is read through the buffer protocol. GPU memory has fetch() and\n"
              "store(), which wait for what its stream had queued when this was made.",
    .tp_basicsize = sizeof(Bytes),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = (destructor)dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = (getbufferproc)get_buffer},
    .tp_methods = methods,
    .tp_getset = attributes,
};
