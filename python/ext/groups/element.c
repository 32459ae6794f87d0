/* The type of a buffer's elements. Python works it out, and the answer is kept for each class
 * of buffer and dtype. */
#include "groups/groups.h"

enum { KNOWN_DTYPES = 32 };

/* A cache, whose oldest entry is replaced first. */
static struct {
    PyObject *kind, *dtype;
    Element element;
} known[KNOWN_DTYPES];

static int look_up(PyObject *buffer, Element *element)
{
#define NAME(code, name, bytes) name,
    static const char *const types[] = {TOW_TYPE_TABLE(NAME)};
#undef NAME
    PyObject *name;
    Py_ssize_t size;
    PyObject *found = call_helper("towline._elements", "element_of", "(O)", buffer);
    if (!found || !PyArg_ParseTuple(found, "Un", &name, &size)) {
        Py_XDECREF(found);
        return -1;
    }
    *element = (Element){TOW_UINT8, (size_t)size, name};
    for (size_t type = 0; type < Py_ARRAY_LENGTH(types); type++)
        if (PyUnicode_CompareWithASCIIString(name, types[type]) == 0)
            *element = (Element){(tow_type)type, 1, NULL};
    Py_XINCREF(element->name);
    Py_DECREF(found);
    return 0;
}

int element_of(PyObject *buffer, Element *element)
{
    static unsigned learned;
    if (PyBytes_CheckExact(buffer) || PyByteArray_CheckExact(buffer)) {
        *element = (Element){TOW_UINT8, 1, NULL};
        return 0;
    }
    PyObject *dtype = PyObject_GetAttr(buffer, names[NAME_dtype]);
    if (!dtype) {
        PyErr_Clear();
        return look_up(buffer, element);
    }
    for (int i = 0; i < KNOWN_DTYPES && known[i].dtype; i++) {
        if (known[i].dtype == dtype && known[i].kind == (PyObject *)Py_TYPE(buffer)) {
            *element = known[i].element;
            Py_XINCREF(element->name);
            Py_DECREF(dtype);
            return 0;
        }
    }
    if (look_up(buffer, element) < 0) {
        Py_DECREF(dtype);
        return -1;
    }
    unsigned i = learned++ % KNOWN_DTYPES;
    /* Releasing the old objects can run any code, so the entry is completed first. */
    PyObject *old[] = {known[i].kind, known[i].dtype, known[i].element.name};
    known[i].kind = Py_NewRef(Py_TYPE(buffer));
    known[i].dtype = dtype;
    known[i].element = *element;
    Py_XINCREF(element->name);
    for (size_t k = 0; k < Py_ARRAY_LENGTH(old); k++)
        Py_XDECREF(old[k]);
    return 0;
}

int refuse_untyped(const char *function, PyObject *buffer)
{
    raise_object(call_helper("towline._elements", "untyped", "(sO)", function, buffer));
    return -1;
}

int refuse_mixed(const char *function, PyObject *data, PyObject *out)
{
    raise_object(call_helper("towline._elements", "mixed", "(sOO)", function, data, out));
    return -1;
}
