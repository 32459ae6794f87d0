/* Between the library's store calls and Python: Ctrl-C, and stores whose methods are Python's. */
#include "stores.h"

#include <poll.h>
#include <stdatomic.h>

static _Thread_local StoreCall *current;
static atomic_bool stopped;
static atomic_int attaching; /* Threads of the library's that are on their way to the GIL. */

static void keep_exception(StoreCall *call, PyObject *exception, tow_status status)
{
    call->status = status;
    Py_XSETREF(call->exception, exception);
}

static bool interrupted(void *context)
{
    StoreCall *call = context;
    PyEval_RestoreThread(call->thread);
    if (call->status != TOW_CANCELLED && PyErr_CheckSignals() < 0)
        keep_exception(call, take_exception(), TOW_CANCELLED);
    PyEval_SaveThread();
    return call->status == TOW_CANCELLED;
}

void store_call_begin(StoreCall *call)
{
    *call = (StoreCall){.outer = current, .thread = PyEval_SaveThread()};
    current = call;
    tow_store_set_interrupt(interrupted, call);
}

int store_call_end(StoreCall *call, tow_status status)
{
    current = call->outer;
    tow_store_set_interrupt(current ? interrupted : NULL, current);
    PyEval_RestoreThread(call->thread);
    if (status == TOW_OK) {
        Py_XDECREF(call->exception);
        return 0;
    }
    if (call->exception && (call->status == status || call->status == TOW_CANCELLED)) {
        raise_object(call->exception);
    } else {
        raise_status(status);
        Py_XDECREF(call->exception);
    }
    return -1;
}

/* A thread that Python does not know must not arrive as it exits. */
static bool attach(PyGILState_STATE *gil)
{
    attaching++;
    bool allowed = !stopped || (current && Py_IsInitialized());
    if (allowed)
        *gil = PyGILState_Ensure();
    attaching--;
    return allowed;
}

PyObject *bridge_stop(PyObject *module UNUSED, PyObject *unused UNUSED)
{
    stopped = true;
    while (attaching > 0)
        WITHOUT_GIL(poll(NULL, 0, 1));
    Py_RETURN_NONE;
}

void bridge_after_fork(void)
{
    attaching = 0;
}

static tow_status status_of(PyObject *exception)
{
    if (!PyErr_GivenExceptionMatches(exception, PyExc_Exception))
        return TOW_CANCELLED;
    for (int status = TOW_UNSUPPORTED; status >= TOW_INVALID; status--)
        if (PyErr_GivenExceptionMatches(exception, error_class((tow_status)status)))
            return (tow_status)status;
    if (PyErr_GivenExceptionMatches(exception, PyExc_ConnectionError))
        return TOW_CONNECT_ERROR;
    return PyErr_GivenExceptionMatches(exception, PyExc_TimeoutError) ? TOW_TIMEOUT : TOW_SYSTEM;
}

static tow_status note_failure(void)
{
    PyObject *exception = take_exception();
    tow_status status = status_of(exception);
    PyObject *text =
        PyUnicode_FromFormat(status == TOW_SYSTEM ? "the store raised %R" : "%S", exception);
    const char *utf8 = text ? PyUnicode_AsUTF8(text) : NULL;
    PyErr_Clear();
    if (current && current->status != TOW_CANCELLED)
        keep_exception(current, exception, status);
    else
        Py_DECREF(exception);
    tow_store_fail(status, utf8 ? utf8 : "the store raised an exception");
    Py_XDECREF(text);
    return status;
}

/* Where a method's result goes: bytes, a list of `count` bytes or Nones, a number, or nowhere. */
typedef struct Result {
    tow_bytes *bytes;
    size_t count;
    int64_t *number;
} Result;

static tow_status take_bytes(PyObject *returned, tow_bytes *bytes)
{
    char *data;
    Py_ssize_t size;
    if (!returned || PyBytes_AsStringAndSize(returned, &data, &size) < 0)
        return note_failure();
    void *copy = malloc((size_t)size + 1);
    if (!copy)
        return tow_store_fail(TOW_NO_MEMORY, "out of memory");
    *bytes = (tow_bytes){memcpy(copy, data, (size_t)size), (size_t)size};
    return TOW_OK;
}

static tow_status take_result(PyObject *returned, Result result)
{
    if (result.number) {
        *result.number = PyLong_AsLongLong(returned);
        return PyErr_Occurred() ? note_failure() : TOW_OK;
    }
    if (!result.bytes)
        return TOW_OK;
    if (!result.count)
        return returned == Py_None ? tow_store_fail(TOW_NOT_FOUND, "no such key")
                                   : take_bytes(returned, result.bytes);
    tow_status status = TOW_OK;
    for (size_t i = 0; i < result.count && status == TOW_OK; i++) {
        PyObject *value = PyList_GetItem(returned, (Py_ssize_t)i);
        if (value != Py_None)
            status = take_bytes(value, &result.bytes[i]);
    }
    return status;
}

static tow_status call_method(void *adapter, const char *name, Result result, const char *format,
                              ...)
{
    PyGILState_STATE gil;
    if (!attach(&gil))
        return tow_store_fail(TOW_CLOSED, "the interpreter is exiting");
    if (current && current->status != TOW_CANCELLED && strcmp(name, "close") != 0)
        keep_exception(current, NULL, TOW_OK);
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *method = arguments ? PyObject_GetAttrString(adapter, name) : NULL;
    PyObject *returned = method ? PyObject_Call(method, arguments, NULL) : NULL;
    tow_status status = returned ? take_result(returned, result) : note_failure();
    Py_XDECREF(returned);
    Py_XDECREF(method);
    Py_XDECREF(arguments);
    PyGILState_Release(gil);
    return status;
}

/* For "y#", which makes None of NULL. */
#define BYTES(pointer)                                                                             \
    (pointer) ? (pointer)->data : NULL, (Py_ssize_t)((pointer) ? (pointer)->size : 0)

static tow_status set(void *adapter, const char *key, tow_bytes value, double ttl)
{
    return call_method(adapter, "set", (Result){0}, "(sy#d)", key, value.data,
                       (Py_ssize_t)value.size, ttl);
}

static tow_status get(void *adapter, const char *key, double wait, tow_bytes *value)
{
    return call_method(adapter, "get", (Result){.bytes = value}, "(sd)", key, wait);
}

static PyObject *list_of_keys(void *argument)
{
    const Batch *batch = argument;
    PyObject *list = PyList_New((Py_ssize_t)batch->count);
    for (size_t i = 0; list && i < batch->count; i++) {
        PyObject *key = PyUnicode_FromString(batch->keys[i]);
        if (!key || PyList_SetItem(list, (Py_ssize_t)i, key) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static tow_status get_many(void *adapter, const char *const *keys, size_t count, tow_bytes *values)
{
    return call_method(adapter, "get_many", (Result){.bytes = values, .count = count}, "(O&)",
                       list_of_keys, &(Batch){count, keys, NULL});
}

static tow_status set_many(void *adapter, const char *const *keys, const tow_bytes *values,
                           size_t count, double ttl)
{
    Batch batch = {count, keys, values};
    return call_method(adapter, "set_many", (Result){0}, "(O&O&d)", list_of_keys, &batch,
                       list_of_values, &batch, ttl);
}

static tow_status add(void *adapter, const char *key, int64_t amount, int64_t *sum)
{
    return call_method(adapter, "add", (Result){.number = sum}, "(sL)", key, (long long)amount);
}

static tow_status compare_set(void *adapter, const char *key, const tow_bytes *expected,
                              const tow_bytes *value, double ttl, bool *swapped)
{
    int64_t number = 0;
    tow_status status = call_method(adapter, "swap", (Result){.number = &number}, "(sy#y#d)", key,
                                    BYTES(expected), BYTES(value), ttl);
    *swapped = number != 0;
    return status;
}

static tow_status remove_key(void *adapter, const char *key)
{
    return call_method(adapter, "delete", (Result){0}, "(s)", key);
}

static tow_status list_keys(void *adapter, const char *prefix, tow_bytes *keys)
{
    return call_method(adapter, "keys", (Result){.bytes = keys}, "(s)", prefix);
}

static void close_store(void *adapter)
{
    call_method(adapter, "close", (Result){0}, "()");
}

static void destroy(void *adapter)
{
    PyGILState_STATE gil;
    if (!attach(&gil))
        return;
    Py_DECREF((PyObject *)adapter);
    PyGILState_Release(gil);
}

tow_status bridge_create(PyObject *adapter, tow_store **store)
{
    static const tow_store_methods methods = {sizeof methods, set,        get,       add,
                                              compare_set,    remove_key, list_keys, close_store,
                                              destroy,        get_many,   set_many};
    tow_status status = tow_store_create(&methods, adapter, store);
    if (status == TOW_OK)
        Py_INCREF(adapter);
    return status;
}
