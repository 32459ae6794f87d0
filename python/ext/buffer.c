/* Finding the bytes of one object. */
#include "ext.h"

int refuse_strided(PyObject *buffer)
{
    PyErr_Format(PyExc_ValueError,
                 "the %s is not C-contiguous (it is strided or Fortran-ordered): use a contiguous "
                 "copy, from numpy.ascontiguousarray(array) or tensor.contiguous()",
                 Py_TYPE(buffer)->tp_name);
    return -1;
}

int refuse_read_only(PyObject *buffer)
{
    PyErr_Format(PyExc_ValueError,
                 "the %s is read-only, so nothing can be written to it: pass a writable buffer, "
                 "such as a bytearray "
                 "or a copy of the array",
                 Py_TYPE(buffer)->tp_name);
    return -1;
}

int refuse_objects(void)
{
    PyErr_SetString(PyExc_ValueError,
                    "the array holds Python objects, whose addresses mean nothing to a peer: "
                    "convert it to a plain dtype with astype(), or pickle it");
    return -1;
}

/* In a struct format, "O" is an object unless it is part of a ":name:". */
static bool format_has_objects(const char *format)
{
    bool in_name = false;
    for (; format && *format; format++) {
        if (*format == ':')
            in_name = !in_name;
        else if (*format == 'O' && !in_name)
            return true;
    }
    return false;
}

static int check_view(const Py_buffer *view, PyObject *buffer, bool writable)
{
    if (format_has_objects(view->format))
        return refuse_objects();
    if (!PyBuffer_IsContiguous(view, 'C'))
        return refuse_strided(buffer);
    return writable && view->readonly ? refuse_read_only(buffer) : 0;
}

/* NumPy is asked for its dtype, not for a format: datetime64 and bfloat16 have none. */
static int protocol_view(Py_buffer *view, PyObject *buffer, bool writable)
{
    bool numpy = numpy_owns(buffer);
    if (numpy && numpy_check_dtype(buffer) < 0)
        return -1;
    if (PyObject_GetBuffer(buffer, view, numpy ? PyBUF_STRIDES : PyBUF_FULL_RO) < 0)
        return -1;
    if (check_view(view, buffer, writable) == 0)
        return 0;
    PyBuffer_Release(view);
    return -1;
}

static int refuse_type(PyObject *buffer)
{
    const char *cure = "pass bytes, a NumPy array, a tensor, or a flat list of those";
    if (PyUnicode_Check(buffer))
        cure = "turn it into bytes with encode()";
    PyErr_Format(PyExc_TypeError, "%s is not a buffer: %s", Py_TYPE(buffer)->tp_name, cure);
    return -1;
}

int view_take(Py_buffer *view, PyObject *buffer, bool writable)
{
    if (numpy_quick_view(view, buffer, writable))
        return 0;
    if (PyByteArray_CheckExact(buffer) || (PyBytes_CheckExact(buffer) && !writable))
        return PyObject_GetBuffer(buffer, view, PyBUF_SIMPLE);
    if (PyObject_TypeCheck(buffer, &BytesType) && bytes_buffer(buffer).memory == TOW_MEMORY_CUDA)
        return gpu_bytes_view(view, buffer);
    if (PyObject_CheckBuffer(buffer)) {
        if (protocol_view(view, buffer, writable) == 0)
            return 0;
        /* CuPy and JAX have the protocol for all their arrays, and refuse it for some. */
        if (PyErr_ExceptionMatches(PyExc_ValueError) || numpy_owns(buffer))
            return -1;
        PyObject *refusal = take_exception();
        if (!PyObject_HasAttrString(buffer, "__dlpack__") &&
            !PyObject_HasAttrString(buffer, "__cuda_array_interface__")) {
            raise_object(refusal);
            return -1;
        }
        Py_DECREF(refusal);
    }
    if (PyObject_HasAttrString(buffer, "__dlpack__"))
        return dlpack_view(view, buffer, writable);
    if (PyObject_HasAttrString(buffer, "__cuda_array_interface__"))
        return gpu_interface_view(view, buffer, writable);
    return refuse_type(buffer);
}

PyObject *buffer_from_address(PyObject *module UNUSED, FAST_ARGUMENTS)
{
    static const Signature signature = {"buffer", 2, 2, {NAME_address, NAME_size, NAME_stream}};
    static char nothing;
    PyObject *values[MAX_PARAMETERS];
    uint64_t address = 0, size = 0;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        parse_u64(values[0], "address", &address) < 0 || parse_u64(values[1], "size", &size) < 0)
        return NULL;
    if ((address == 0 && size > 0) || size > PY_SSIZE_T_MAX || size > UINTPTR_MAX - address)
        return PyErr_Format(PyExc_ValueError, "no memory of %R bytes can be at address %R",
                            values[1], values[0]);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): that is what the caller asks for. */
    char *start = address ? (char *)(uintptr_t)address : &nothing;
    if (size && tow_cuda_owns(start))
        return call_helper("towline._gpu", "GpuBuffer", "(KKO)", (unsigned long long)address,
                           (unsigned long long)size, values[2] ? values[2] : Py_None);
    return PyMemoryView_FromMemory(start, (Py_ssize_t)size, PyBUF_WRITE);
}
