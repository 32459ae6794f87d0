/* towline._core: the module, and its ties to the life of the process. */
#include "ext.h"

#include <pthread.h>

unsigned fork_count;

PyObject *helper(const char *module, const char *name)
{
    PyObject *imported = PyImport_ImportModule(module);
    if (!imported)
        return NULL;
    PyObject *attribute = PyObject_GetAttrString(imported, name);
    Py_DECREF(imported);
    return attribute;
}

PyObject *call_helper(const char *module, const char *name, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *function = arguments ? helper(module, name) : NULL;
    PyObject *result = function ? PyObject_Call(function, arguments, NULL) : NULL;
    Py_XDECREF(function);
    Py_XDECREF(arguments);
    return result;
}

int add_methods(PyTypeObject *type, PyMethodDef *methods)
{
    for (; methods->ml_name; methods++) {
        PyObject *method = PyDescr_NewMethod(type, methods);
        int outcome = method ? PyDict_SetItemString(type->tp_dict, methods->ml_name, method) : -1;
        Py_XDECREF(method);
        if (outcome < 0)
            return -1;
    }
    PyType_Modified(type);
    return 0;
}

static void after_fork_in_child(void)
{
    fork_count++;
    nodes_after_fork();
    callbacks_after_fork();
    log_after_fork();
}

static PyObject *shut_down(PyObject *module UNUSED, PyObject *unused UNUSED)
{
    log_drain();
    callbacks_stop();
    nodes_close_all();
    Py_RETURN_NONE;
}

static PyObject *parse_size(PyObject *module UNUSED, PyObject *argument)
{
    const char *text;
    uint64_t size;
    if (!PyArg_Parse(argument, "s", &text))
        return NULL;
    tow_status status = tow_parse_size(text, &size);
    return status == TOW_OK ? PyLong_FromUnsignedLongLong(size) : raise_status(status);
}

static PyObject *user_token(PyObject *module UNUSED, PyObject *unused UNUSED)
{
    char token[TOW_TOKEN_MAX + 1];
    tow_status status = tow_user_token(token);
    return status == TOW_OK ? PyBytes_FromString(token) : raise_status(status);
}

static PyMethodDef functions[] = {
    {"first", METHOD(first_start), FAST_KEYWORDS,
     "first($module, /, ops, *, timeout=None)\n--\n\n"
     "Gives an op whose result is the first of `ops` to end, whether that has succeeded or not.\n\n"
     "The others run on, also after a cancel or a timeout."},
    {"gather", METHOD(gather_start), FAST_KEYWORDS,
     "gather($module, /, ops, *, timeout=None)\n--\n\n"
     "Makes one op of many, which gives the list of their results for one wake-up.\n\n"
     "On a failure, a cancel or a timeout it cancels the rest, and ends only when all have ended.\n"
     "Those that had succeeded keep their results, so keep the ops if those matter."},
    {"buffer", METHOD(buffer_from_address), FAST_KEYWORDS,
     "buffer($module, /, address, size, *, stream=None)\n--\n\n"
     "Wraps `size` bytes of host or CUDA memory at `address` as a writable buffer.\n\n"
     "It neither touches nor owns them: keep them valid until the ops that use them have ended.\n"
     "Each op on CUDA memory first waits for what `stream` has queued: a stream, or its address.\n"
     "By default, that is CUDA's default stream.\n\n"
     "Of a memoryview's ways, CUDA memory has tobytes() and assignment to a slice. Both wait."},
    {"_allocate_on_gpu", bytes_allocate_on_gpu, METH_VARARGS,
     "_allocate_on_gpu($module, device, size, reserve, /)\n--\n\n"
     "Raises unless `reserve` bytes of the GPU stay free."},
    {"_trim_gpu", bytes_trim_gpu, METH_NOARGS,
     "_trim_gpu($module, /)\n--\n\nWaits until the driver has all that towline has freed."},
    {"_idle_stream", gpu_idle_stream, METH_O, "_idle_stream($module, device, /)\n--\n\n"},
    {"parse_size", parse_size, METH_O,
     "parse_size($module, text, /)\n--\n\nThe bytes in a size such as \"4096\" or \"64MiB\"."},
    {"_user_token", user_token, METH_NOARGS,
     "_user_token($module, /)\n--\n\nThe token in the user's token file, made if need be."},
    {"_examine", doctor_examine, METH_VARARGS,
     "_examine($module, report, ucx_fallback, target=None, /)\n--\n\n"
     "Calls report(verdict, topic, text, cure) for each finding. False if any has failed."},
    {"_log_echo", log_echo, METH_VARARGS,
     "_log_echo($module, level, text=None, /)\n--\n\n"
     "Whether TOWLINE_LOG asks for that level. If so, it writes the text."},
    {"_memfd_create", system_memfd_create, METH_O,
     "_memfd_create($module, name, /)\n--\n\nLike os.memfd_create()."},
    {"_pidfd_open", system_pidfd_open, METH_O,
     "_pidfd_open($module, pid, /)\n--\n\nLike os.pidfd_open()."},
    {"_watched", watcher_list, METH_O,
     "_watched($module, loop, /)\n--\n\n"
     "For each op that the loop waits for, a list of (callback, op, context)."},
    {"_shut_down", shut_down, METH_NOARGS,
     "_shut_down($module, /)\n--\n\nCloses every node, as the interpreter exits."},
    {0},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "towline._core",
    .m_doc = "The C library's objects, for Python.",
    .m_size = -1,
    .m_methods = functions,
};

static int add_types(PyObject *module)
{
    PyTypeObject *hidden[] = {&AwaiterType, &GpuViewType, &PayloadType, &WatcherType, NULL};
    PyTypeObject *shown[] = {&BytesType,    &CompletionQueueType,
                             &ListenerType, &MessageType,
                             &NodeType,     &OpType,
                             &PeerType,     NULL};
    for (PyTypeObject **type = hidden; *type; type++)
        if (PyType_Ready(*type) < 0)
            return -1;
    for (PyTypeObject **type = shown; *type; type++)
        if (PyModule_AddType(module, *type) < 0)
            return -1;
    int (*const folders[])(PyObject *) = {regions_init, stores_init,  groups_init,
                                          calls_init,   storage_init, weights_init};
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++)
        if (folders[i](module) < 0)
            return -1;
    return 0;
}

PyMODINIT_FUNC PyInit__core(void)
{
    if (pthread_atfork(NULL, NULL, after_fork_in_child) != 0)
        return PyErr_NoMemory();
    callbacks_init();
    PyObject *module = PyModule_Create(&definition);
    if (module && (arguments_init() < 0 || errors_init(module) < 0 || add_types(module) < 0 ||
                   PyModule_AddStringConstant(module, "__version__", tow_version()) < 0))
        Py_CLEAR(module);
    return module;
}
