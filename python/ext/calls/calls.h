/* What the files of this folder share. */
#ifndef TOWLINE_EXT_CALLS_H
#define TOWLINE_EXT_CALLS_H

#include "ext.h"

/* Each ends with an empty entry. */
extern PyMethodDef calling_methods[], object_methods[], serving_methods[], serving_functions[],
    plain_functions[];

PyObject *encode_object(PyObject *module, PyObject *object);
PyObject *decode_object(PyObject *module, PyObject *data);

/* A call's name, borrowed from `value`. */
const char *parse_call_name(PyObject *value);

/* A writable memoryview of what the library has allocated for a successful op. */
PyObject *view_of_data(Op *op);

/* For private functions, which take only positional arguments. */
int check_count(Py_ssize_t given, Py_ssize_t wanted);

#endif
