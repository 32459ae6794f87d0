/* NumPy arrays, without NumPy's headers and without importing it.
 *
 * The buffer protocol costs NumPy an allocation for each call, so a plain array is read directly.
 * A reference is all that NumPy's own export holds, too. */
#include "ext.h"

/* The first fields of an ndarray, which are part of NumPy's ABI. They are trusted only if `dtype`
 * is an object that an array's `dtype` attribute has given before. */
typedef struct Array {
    PyObject ob_base;
    char *data;
    int dimensions;
    Py_ssize_t *shape;
    Py_ssize_t *strides;
    PyObject *base;
    PyObject *dtype;
    unsigned flags;
} Array;

#define C_CONTIGUOUS 0x1U
#define WRITABLE 0x400U
#define WARN_ON_WRITE 0x80000000U

enum { KNOWN_DTYPES = 16 };

static PyTypeObject *array_type;

/* A cache of dtypes that hold no objects. The oldest entry is replaced first. */
static struct {
    PyObject *dtype;
    Py_ssize_t item_size;
} known[KNOWN_DTYPES];

static int find_known(const PyObject *dtype)
{
    for (int i = 0; i < KNOWN_DTYPES && known[i].dtype; i++)
        if (known[i].dtype == dtype)
            return i;
    return -1;
}

bool numpy_quick_view(Py_buffer *view, PyObject *buffer, bool writable)
{
    if (Py_TYPE(buffer) != array_type)
        return false;
    const Array *array = (const Array *)buffer;
    unsigned needed = writable ? C_CONTIGUOUS | WRITABLE : C_CONTIGUOUS;
    int i = find_known(array->dtype);
    if (i < 0 || (array->flags & (needed | WARN_ON_WRITE)) != needed)
        return false;
    view->len = known[i].item_size;
    for (int axis = 0; axis < array->dimensions; axis++)
        view->len *= array->shape[axis];
    view->buf = array->data;
    view->obj = Py_NewRef(buffer);
    return true;
}

bool numpy_owns(PyObject *buffer)
{
    for (PyTypeObject *type = Py_TYPE(buffer); type; type = type->tp_base) {
        if (strcmp(type->tp_name, "numpy.generic") == 0)
            return true;
        if (strcmp(type->tp_name, "numpy.ndarray") != 0)
            continue;
        /* A view from numpy_quick_view() is released like any other. That is safe only if releasing
         * an array's view does nothing but drop a reference. */
        if (!array_type && type->tp_as_buffer && !type->tp_as_buffer->bf_releasebuffer)
            array_type = (PyTypeObject *)Py_NewRef(type);
        return true;
    }
    return false;
}

static Py_ssize_t integer_attribute(PyObject *object, const char *name)
{
    PyObject *value = PyObject_GetAttrString(object, name);
    Py_ssize_t integer = value ? PyLong_AsSsize_t(value) : -1;
    Py_XDECREF(value);
    return integer;
}

static int learn(PyObject *dtype)
{
    static unsigned learned;
    Py_ssize_t has_objects = integer_attribute(dtype, "hasobject");
    if (has_objects != 0)
        return has_objects < 0 ? -1 : refuse_objects();
    Py_ssize_t item_size = integer_attribute(dtype, "itemsize");
    if (item_size < 0)
        return -1;
    unsigned i = learned++ % KNOWN_DTYPES;
    known[i].item_size = item_size;
    Py_XSETREF(known[i].dtype, Py_NewRef(dtype));
    return 0;
}

int numpy_check_dtype(PyObject *buffer)
{
    PyObject *dtype = PyObject_GetAttr(buffer, names[NAME_dtype]);
    if (!dtype)
        return -1;
    int outcome = find_known(dtype) >= 0 ? 0 : learn(dtype);
    Py_DECREF(dtype);
    return outcome;
}
