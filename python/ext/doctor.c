/* The findings of `towline doctor`, passed one by one to a Python function. */
#include "ext.h"

/* If the function raises, its exception is kept until the doctor has finished. */
static void pass_on(const tow_finding *finding, void *function)
{
    static const char *const verdicts[] = {[TOW_VERDICT_OK] = "ok",
                                           [TOW_VERDICT_NOTE] = "note",
                                           [TOW_VERDICT_WARNING] = "warning",
                                           [TOW_VERDICT_FAILED] = "failed"};
    PyGILState_STATE state = PyGILState_Ensure();
    if (!PyErr_Occurred())
        Py_XDECREF(PyObject_CallFunction(function, "ssNN", verdicts[finding->verdict],
                                         finding->topic, text_or_none(finding->text),
                                         text_or_none(finding->cure)));
    PyGILState_Release(state);
}

PyObject *doctor_examine(PyObject *module UNUSED, PyObject *args)
{
    tow_node_options options = TOW_NODE_OPTIONS_INIT;
    PyObject *function;
    const char *target = NULL;
    Py_ssize_t size;
    bool works;
    if (!PyArg_ParseTuple(args, "Oz#|z", &function, &options.ucx_fallback, &size, &target))
        return NULL;
    WITHOUT_GIL(works = target ? tow_doctor_connect(&options, target, pass_on, function)
                               : tow_doctor_examine(&options, pass_on, function));
    return PyErr_Occurred() ? NULL : PyBool_FromLong(works);
}
