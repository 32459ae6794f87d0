/* The bytes of any buffer, for code that has to touch them itself. */
#include "ext.h"

#include <time.h>

typedef struct Bytes {
    PyObject ob_base;
    BufferHold hold;
    tow_buffer whole;
    bool owned; /* It is from tow_cuda_allocate(). */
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
    if (self->owned)
        tow_cuda_free(self->whole);
    Py_TYPE(self)->tp_free(self);
}

PyObject *bytes_adopt(tow_buffer allocated)
{
    Bytes *self = (Bytes *)PyType_GenericAlloc(&BytesType, 0);
    if (!self) {
        tow_cuda_free(allocated);
        return NULL;
    }
    self->whole = allocated;
    self->owned = true;
    return (PyObject *)self;
}

PyObject *bytes_allocate_on_gpu(PyObject *module UNUSED, PyObject *args)
{
    int device;
    Py_ssize_t size, reserve;
    tow_buffer buffer;
    tow_status status;
    if (!PyArg_ParseTuple(args, "inn", &device, &size, &reserve))
        return NULL;
    WITHOUT_GIL(status = tow_cuda_allocate(device, (size_t)size, (size_t)reserve, &buffer));
    return status == TOW_OK ? bytes_adopt(buffer) : raise_status(status);
}

tow_buffer bytes_buffer(PyObject *bytes)
{
    return ((Bytes *)bytes)->whole;
}

static tow_status try_copy(tow_buffer to, tow_buffer from)
{
    to.size = from.size = Py_MIN(to.size, from.size);
    if (from.memory == TOW_MEMORY_HOST && to.memory == TOW_MEMORY_HOST && to.size) {
        memcpy(to.data, from.data, to.size);
        return TOW_OK;
    }
    if (from.memory == TOW_MEMORY_HOST)
        return tow_cuda_copy(to, from.data, true);
    return to.memory == TOW_MEMORY_HOST ? tow_cuda_copy(from, to.data, false)
                                        : tow_cuda_copy_between(to, from);
}

/* Between two looks at the GPU. */
static int pause_briefly(void)
{
    WITHOUT_GIL(nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL));
    return PyErr_CheckSignals();
}

PyObject *bytes_trim_gpu(PyObject *module UNUSED, PyObject *args UNUSED)
{
    while (tow_cuda_trim() == TOW_PENDING)
        if (pause_briefly() < 0)
            return NULL;
    Py_RETURN_NONE;
}

static int copy(tow_buffer to, tow_buffer from)
{
    tow_status status;
    for (;;) {
        WITHOUT_GIL(status = try_copy(to, from));
        if (status != TOW_PENDING)
            break;
        if (pause_briefly() < 0)
            return -1;
    }
    if (status != TOW_OK)
        raise_status(status);
    return status == TOW_OK ? 0 : -1;
}

PyObject *bytes_from_gpu(tow_buffer buffer)
{
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)buffer.size);
    if (bytes && copy(tow_host_buffer(PyBytes_AS_STRING(bytes), buffer.size), buffer) < 0)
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
    int outcome = copy(tow_host_buffer(into.buf, (size_t)into.len), cut(self, start, into.len));
    PyBuffer_Release(&into);
    return outcome < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *store(Bytes *self, PyObject *args)
{
    Py_ssize_t start;
    PyObject *source;
    BufferHold hold;
    Parts parts;
    if (!PyArg_ParseTuple(args, "nO", &start, &source) ||
        hold_take(&hold, source, false, &parts) < 0)
        return NULL;
    int outcome = 0;
    for (size_t i = 0; i < parts.count && outcome == 0; i++) {
        Py_ssize_t size = (Py_ssize_t)parts.items[i].size;
        outcome = copy(cut(self, start, size), parts.items[i]);
        start += size;
    }
    PyObject *failure = outcome < 0 ? take_exception() : NULL;
    parts_free(&parts);
    hold_release(&hold);
    return failure ? raise_object(failure) : Py_NewRef(Py_None);
}

static PyObject *part(Bytes *self, PyObject *args)
{
    Py_ssize_t start, size;
    if (!PyArg_ParseTuple(args, "nn", &start, &size))
        return NULL;
    Bytes *made = (Bytes *)PyObject_CallOneArg((PyObject *)&BytesType, (PyObject *)self);
    if (made)
        made->whole = cut(self, start, size);
    return (PyObject *)made;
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

static PyObject *get_device(Bytes *self, void *closure UNUSED)
{
    return PyLong_FromLong(self->whole.device);
}

static PyMethodDef methods[] = {
    {"part", METHOD(part), METH_VARARGS, "part($self, start, size, /)\n--\n\n"},
    {"fetch", METHOD(fetch), METH_VARARGS, "fetch($self, start, size, /)\n--\n\n"},
    {"fetch_into", METHOD(fetch_into), METH_VARARGS, "fetch_into($self, start, into, /)\n--\n\n"},
    {"store", METHOD(store), METH_VARARGS, "store($self, start, data, /)\n--\n\n"},
    {0},
};

static PyGetSetDef attributes[] = {
    {"nbytes", (getter)get_size, NULL, NULL, NULL},
    {"device", (getter)get_device, NULL, NULL, NULL},
    {"on_gpu", (getter)get_on_gpu, NULL, NULL, NULL},
    {0},
};

PyTypeObject BytesType = {
    STATIC_TYPE,
    .tp_name = "towline._core._Bytes",
    .tp_doc = "_Bytes(buffer, /)\n--\n\n"
              "Host memory is read through the buffer protocol. GPU memory has fetch() and\n"
              "store(), which wait for what its stream had queued when this was made. So\n"
              "does an op that gets this as its buffer.",
    .tp_basicsize = sizeof(Bytes),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = create,
    .tp_dealloc = (destructor)dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = (getbufferproc)get_buffer},
    .tp_methods = methods,
    .tp_getset = attributes,
};
