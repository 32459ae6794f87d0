/* Views of GPU memory, and the events that order them after their streams. */
#include "ext.h"

/* The `obj` of a Py_buffer that describes GPU memory. */
typedef struct GpuView {
    PyObject ob_base;
    PyObject *owner;
    void *stream;
    void *event; /* NULL if another view of the same buffer has the same stream. */
    int device;
    bool marked; /* The owner is of BytesType, and has the event. */
} GpuView;

static int traverse(GpuView *self, visitproc visit, void *arg)
{
    Py_VISIT(self->owner);
    return 0;
}

static void dealloc(GpuView *self)
{
    PyObject_GC_UnTrack(self);
    if (self->event) /* The driver may make this wait for seconds. */
        WITHOUT_GIL(tow_cuda_unmark(self->device, self->event));
    Py_DECREF(self->owner);
    PyObject_GC_Del(self);
}

PyTypeObject GpuViewType = {
    STATIC_TYPE,
    .tp_name = "towline._core._GpuView",
    .tp_basicsize = sizeof(GpuView),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)traverse,
    .tp_dealloc = (destructor)dealloc,
};

int gpu_view(Py_buffer *view, PyObject *stream)
{
    void *address = stream ? PyLong_AsVoidPtr(stream) : NULL;
    GpuView *self = PyErr_Occurred() ? NULL : (GpuView *)PyType_GenericAlloc(&GpuViewType, 0);
    if (!self) {
        PyObject *failure = take_exception();
        Py_CLEAR(view->obj);
        raise_object(failure);
        return -1;
    }
    self->owner = view->obj;
    self->stream = address;
    view->obj = (PyObject *)self;
    return ON_GPU;
}

int gpu_interface_view(Py_buffer *view, PyObject *buffer, bool writable)
{
    PyObject *stream;
    unsigned long long address;
    int read_only, contiguous, outcome = -1;
    PyObject *found = call_helper("towline._gpu", "describe", "(O)", buffer);
    if (!found ||
        !PyArg_ParseTuple(found, "KnppO", &address, &view->len, &read_only, &contiguous, &stream)) {
        Py_XDECREF(found);
        return -1;
    }
    if (!contiguous) {
        refuse_strided(buffer);
    } else if (writable && read_only) {
        refuse_read_only(buffer);
    } else {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): that is how the interface gives it. */
        view->buf = (void *)(uintptr_t)address;
        /* In a tuple, since releasing a view would call the buffer's own protocol. */
        view->obj = PyTuple_Pack(1, buffer);
        outcome = !view->obj ? -1 : view->len ? gpu_view(view, stream) : 0;
    }
    Py_DECREF(found);
    return outcome;
}

int gpu_bytes_view(Py_buffer *view, PyObject *bytes)
{
    tow_buffer buffer = bytes_buffer(bytes);
    view->buf = buffer.data;
    view->len = (Py_ssize_t)buffer.size;
    view->obj = Py_NewRef(bytes);
    int outcome = gpu_view(view, NULL);
    if (outcome == ON_GPU)
        ((GpuView *)view->obj)->marked = true;
    return outcome;
}

static GpuView *gpu_of(const Py_buffer *view)
{
    return view->obj && Py_IS_TYPE(view->obj, &GpuViewType) ? (GpuView *)view->obj : NULL;
}

/* The first use of a GPU may wait for kernels, which may wait for other threads. */
static tow_status mark_streams(const Py_buffer *views, tow_buffer *parts, size_t count)
{
    tow_status status = tow_cuda_locate(parts, count);
    const GpuView *marked = NULL;
    for (size_t i = 0; i < count && status == TOW_OK; i++) {
        if (parts[i].memory != TOW_MEMORY_CUDA)
            continue;
        GpuView *one = (GpuView *)views[i].obj;
        one->device = parts[i].device;
        if (one->marked) {
            parts[i].ready = bytes_buffer(one->owner).ready;
            continue;
        }
        if (!marked || marked->stream != one->stream || marked->device != one->device) {
            status = tow_cuda_mark(one->device, one->stream, &one->event);
            marked = one;
        }
        parts[i].ready = marked->event;
    }
    return status;
}

int gpu_describe(const Py_buffer *views, tow_buffer *parts, size_t count)
{
    tow_status status;
    for (size_t i = 0; i < count; i++)
        if (gpu_of(&views[i]))
            parts[i].memory = TOW_MEMORY_CUDA;
    WITHOUT_GIL(status = mark_streams(views, parts, count));
    if (status != TOW_OK)
        raise_status(status);
    return status == TOW_OK ? 0 : -1;
}

PyObject *gpu_idle_stream(PyObject *module UNUSED, PyObject *device)
{
    int number;
    void *stream;
    tow_status status;
    if (!PyArg_Parse(device, "i", &number))
        return NULL;
    WITHOUT_GIL(status = tow_cuda_idle_stream(number, &stream));
    return status == TOW_OK ? PyLong_FromVoidPtr(stream) : raise_status(status);
}
