/* Adds the functions of this folder to the module. */
#include "weights.h"

static int add_formats(PyObject *module)
{
#define UNITS(code, name, bytes) "si"
#define ITEM(code, name, bytes) , name, code
    PyObject *formats =
        Py_BuildValue("{" TOW_FLOAT_FORMAT_TABLE(UNITS) "}" TOW_FLOAT_FORMAT_TABLE(ITEM));
#undef ITEM
#undef UNITS
    int outcome = PyModule_AddObjectRef(module, "_FLOAT_FORMATS", formats);
    Py_XDECREF(formats);
    return outcome;
}

int weights_init(PyObject *module)
{
    if (add_formats(module) < 0 || PyModule_AddFunctions(module, array_functions) < 0)
        return -1;
    return PyModule_AddFunctions(module, custom_op_functions);
}
