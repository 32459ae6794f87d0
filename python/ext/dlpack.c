/* Tensors that come through DLPack.
 *
 * The capsule is held but never consumed, so its own destructor hands the tensor back. */
#include "ext.h"

typedef struct Tensor {
    char *data;
    int32_t device_kind;
    int32_t device;
    int32_t dimensions;
    uint8_t type_code;
    uint8_t bits;
    uint16_t lanes;
    const int64_t *shape;
    const int64_t *strides; /* In elements; NULL when contiguous. */
    uint64_t byte_offset;
} Tensor;

typedef struct VersionedTensor {
    uint32_t major;
    uint32_t minor;
    void *manager;
    void (*deleter)(struct VersionedTensor *);
    uint64_t flags;
    Tensor tensor;
} VersionedTensor;

enum { DEVICE_CPU = 1, DEVICE_CUDA_PINNED = 3, DEVICE_ROCM_PINNED = 11 };
enum { DEVICE_CUDA = 2, DEVICE_CUDA_MANAGED = 13 };

#define FLAG_READ_ONLY 0x1U
#define FLAG_COPIED 0x2U
#define FLAG_PADDED 0x4U

static const Tensor *open_capsule(PyObject *capsule, uint64_t *flags)
{
    *flags = 0;
    if (PyCapsule_IsValid(capsule, "dltensor"))
        return PyCapsule_GetPointer(capsule, "dltensor");
    const VersionedTensor *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!versioned || versioned->major != 1) {
        PyErr_SetString(PyExc_ValueError, "__dlpack__() gave no tensor of DLPack 0 or 1");
        return NULL;
    }
    *flags = versioned->flags;
    return &versioned->tensor;
}

/* Returns -1 if the elements are not in C order. */
static int64_t count_elements(const Tensor *tensor)
{
    int64_t count = 1;
    bool contiguous = true;
    for (int axis = tensor->dimensions - 1; axis >= 0; axis--) {
        if (tensor->strides && tensor->shape[axis] != 1 && tensor->strides[axis] != count)
            contiguous = false;
        count *= tensor->shape[axis];
    }
    return contiguous || count == 0 ? count : -1;
}

static int check_gpu_writable(PyObject *buffer)
{
    PyObject *answer = call_helper("towline._dlpack", "is_read_only", "(O)", buffer);
    bool read_only = answer == Py_True;
    Py_XDECREF(answer);
    return !answer ? -1 : read_only ? refuse_read_only(buffer) : 0;
}

static int describe(Py_buffer *view, PyObject *capsule, PyObject *buffer, bool writable)
{
    uint64_t flags;
    const Tensor *tensor = open_capsule(capsule, &flags);
    if (!tensor)
        return -1;
    int32_t kind = tensor->device_kind;
    bool on_gpu = kind == DEVICE_CUDA || kind == DEVICE_CUDA_MANAGED;
    if (!on_gpu && kind != DEVICE_CPU && kind != DEVICE_CUDA_PINNED && kind != DEVICE_ROCM_PINNED) {
        PyErr_Format(error_class(TOW_UNSUPPORTED),
                     "the buffer is on a device of DLPack's kind %d, and towline moves only host "
                     "and CUDA memory: copy it to the host, with tensor.cpu() or array.get()",
                     (int)kind);
        return -1;
    }
    int64_t count = count_elements(tensor);
    if (count < 0)
        return refuse_strided(buffer);
    if (writable && (flags & (FLAG_READ_ONLY | FLAG_COPIED)))
        return refuse_read_only(buffer);
    if (writable && on_gpu && check_gpu_writable(buffer) < 0)
        return -1;
    if (count > 0 && !tensor->data) {
        PyErr_SetString(PyExc_ValueError, "the tensor has a shape but no memory: allocate it");
        return -1;
    }
    int64_t bits = (int64_t)((flags & FLAG_PADDED) ? 8 : tensor->bits) * tensor->lanes;
    view->buf = count > 0 ? tensor->data + tensor->byte_offset : NULL;
    view->len = (count * bits + 7) / 8;
    return on_gpu && count > 0 ? ON_GPU : 0;
}

int dlpack_view(Py_buffer *view, PyObject *buffer, bool writable)
{
    static PyObject *export;
    if (!export)
        export = helper("towline._dlpack", "export");
    view->obj = export ? PyObject_CallOneArg(export, buffer) : NULL;
    if (!view->obj)
        return -1;
    bool paired = PyTuple_CheckExact(view->obj) && PyTuple_GET_SIZE(view->obj) == 2;
    int outcome =
        describe(view, paired ? PyTuple_GET_ITEM(view->obj, 0) : view->obj, buffer, writable);
    if (outcome == 0)
        return 0;
    if (outcome == ON_GPU)
        return gpu_view(view, paired ? PyTuple_GET_ITEM(view->obj, 1) : NULL);
    /* A capsule's destructor need not expect an exception to be set. */
    PyObject *refusal = take_exception();
    Py_CLEAR(view->obj);
    raise_object(refusal);
    return -1;
}
