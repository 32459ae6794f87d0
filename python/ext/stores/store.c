/* The library's stores, behind towline._stores.store.Native, which checks the arguments' types. */
#include "stores.h"

typedef struct Store {
    PyObject ob_base;
    tow_store *store;
} Store;

PyObject *store_wrap(tow_store *store)
{
    Store *self = PyObject_New(Store, &StoreType);
    if (self)
        self->store = store;
    else
        WITHOUT_GIL(tow_store_release(store));
    return (PyObject *)self;
}

/* It may run while an exception is on its way, and a store written in Python then runs code. */
static void store_dealloc(Store *self)
{
    PyObject *kind, *exception, *traceback;
    PyErr_Fetch(&kind, &exception, &traceback);
    WITHOUT_GIL(tow_store_release(self->store));
    PyErr_Restore(kind, exception, traceback);
    PyObject_Free(self);
}

tow_store *store_from_object(PyObject *object)
{
    Store *handle = (Store *)call_helper("towline._stores.store", "handle_of", "(O)", object);
    tow_store *store = handle ? tow_store_retain(handle->store) : NULL;
    Py_XDECREF(handle);
    return store;
}

PyObject *bytes_from_store(tow_bytes bytes)
{
    PyObject *object = PyBytes_FromStringAndSize(bytes.data, (Py_ssize_t)bytes.size);
    free(bytes.data);
    return object;
}

static PyObject *store_set(Store *self, PyObject *args)
{
    const char *key;
    char *data;
    Py_ssize_t size;
    double ttl;
    StoreCall call;
    if (!PyArg_ParseTuple(args, "sy#d", &key, &data, &size, &ttl))
        return NULL;
    store_call_begin(&call);
    tow_status status = tow_store_set(self->store, key, (tow_bytes){data, (size_t)size}, ttl);
    return store_call_end(&call, status) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *store_get(Store *self, PyObject *args)
{
    const char *key;
    double timeout;
    tow_bytes value;
    StoreCall call;
    if (!PyArg_ParseTuple(args, "sd", &key, &timeout))
        return NULL;
    store_call_begin(&call);
    tow_status status = tow_store_get(self->store, key, timeout, &value);
    return store_call_end(&call, status) < 0 ? NULL : bytes_from_store(value);
}

PyObject *list_of_values(void *argument)
{
    const Batch *batch = argument;
    PyObject *list = PyList_New((Py_ssize_t)batch->count);
    for (size_t i = 0; list && i < batch->count; i++) {
        PyObject *value =
            Py_BuildValue("y#", batch->values[i].data, (Py_ssize_t)batch->values[i].size);
        if (!value || PyList_SetItem(list, (Py_ssize_t)i, value) < 0)
            Py_CLEAR(list);
    }
    return list;
}

/* Gives one allocation that holds the values and then the keys of `batch`. They borrow from the two
 * tuples. Without `values`, they are zeros. */
static tow_bytes *parse_batch(PyObject *keys, PyObject *values, Batch *batch)
{
    Py_ssize_t count = PyTuple_GET_SIZE(keys);
    tow_bytes *parsed = PyMem_Calloc((size_t)count + 1, sizeof *parsed + sizeof(char *));
    if (!parsed) {
        PyErr_NoMemory();
        return NULL;
    }
    const char **texts = (const char **)(parsed + count);
    for (Py_ssize_t i = 0; i < count; i++) {
        char *data = NULL;
        Py_ssize_t size = 0;
        PyObject *value = values ? PyTuple_GetItem(values, i) : NULL;
        if ((values && (!value || PyBytes_AsStringAndSize(value, &data, &size) < 0)) ||
            !PyArg_Parse(PyTuple_GET_ITEM(keys, i), "s", &texts[i])) {
            PyMem_Free(parsed);
            return NULL;
        }
        parsed[i] = (tow_bytes){data, (size_t)size};
    }
    *batch = (Batch){(size_t)count, texts, parsed};
    return parsed;
}

static PyObject *store_get_many(Store *self, PyObject *args)
{
    PyObject *keys;
    Batch batch;
    StoreCall call;
    tow_bytes *values =
        PyArg_ParseTuple(args, "O!", &PyTuple_Type, &keys) ? parse_batch(keys, NULL, &batch) : NULL;
    if (!values)
        return NULL;
    store_call_begin(&call);
    tow_status status = tow_store_get_many(self->store, batch.keys, batch.count, values);
    PyObject *list = store_call_end(&call, status) < 0 ? NULL : list_of_values(&batch);
    for (size_t i = 0; i < batch.count; i++)
        free(values[i].data);
    PyMem_Free(values);
    return list;
}

static PyObject *store_set_many(Store *self, PyObject *args)
{
    PyObject *keys, *given;
    double ttl;
    Batch batch;
    StoreCall call;
    if (!PyArg_ParseTuple(args, "O!O!d", &PyTuple_Type, &keys, &PyTuple_Type, &given, &ttl))
        return NULL;
    tow_bytes *values = parse_batch(keys, given, &batch);
    if (!values)
        return NULL;
    store_call_begin(&call);
    tow_status status = tow_store_set_many(self->store, batch.keys, values, batch.count, ttl);
    PyObject *result = store_call_end(&call, status) < 0 ? NULL : Py_NewRef(Py_None);
    PyMem_Free(values);
    return result;
}

static PyObject *store_add(Store *self, PyObject *args)
{
    const char *key;
    long long amount;
    int64_t sum;
    StoreCall call;
    if (!PyArg_ParseTuple(args, "sL", &key, &amount))
        return NULL;
    store_call_begin(&call);
    tow_status status = tow_store_add(self->store, key, amount, &sum);
    return store_call_end(&call, status) < 0 ? NULL : PyLong_FromLongLong(sum);
}

static PyObject *store_swap(Store *self, PyObject *args)
{
    const char *key;
    char *data[2];
    Py_ssize_t size[2];
    double ttl;
    bool swapped;
    StoreCall call;
    if (!PyArg_ParseTuple(args, "sz#z#d", &key, &data[0], &size[0], &data[1], &size[1], &ttl))
        return NULL;
    tow_bytes expected = {data[0], (size_t)size[0]}, value = {data[1], (size_t)size[1]};
    store_call_begin(&call);
    tow_status status = tow_store_compare_set(self->store, key, data[0] ? &expected : NULL,
                                              data[1] ? &value : NULL, ttl, &swapped);
    return store_call_end(&call, status) < 0 ? NULL : PyBool_FromLong(swapped);
}

static PyObject *store_delete(Store *self, PyObject *argument)
{
    const char *key;
    StoreCall call;
    if (!PyArg_Parse(argument, "s", &key))
        return NULL;
    store_call_begin(&call);
    tow_status status = tow_store_delete(self->store, key);
    return store_call_end(&call, status) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *store_keys(Store *self, PyObject *argument)
{
    const char *prefix;
    tow_bytes keys;
    StoreCall call;
    if (!PyArg_Parse(argument, "s", &prefix))
        return NULL;
    store_call_begin(&call);
    tow_status status = tow_store_keys(self->store, prefix, &keys);
    return store_call_end(&call, status) < 0 ? NULL : bytes_from_store(keys);
}

static PyObject *store_prefixed(Store *self, PyObject *argument)
{
    const char *prefix;
    tow_store *part;
    if (!PyArg_Parse(argument, "s", &prefix))
        return NULL;
    tow_status status = tow_store_prefixed(self->store, prefix, &part);
    return status == TOW_OK ? store_wrap(part) : raise_status(status);
}

static PyObject *store_close(Store *self, PyObject *unused UNUSED)
{
    WITHOUT_GIL(tow_store_close(self->store));
    Py_RETURN_NONE;
}

static PyObject *store_url(Store *self, PyObject *unused UNUSED)
{
    return text_or_none(tow_store_url(self->store));
}

static PyObject *start(PyObject *args,
                       tow_status (*how)(const char *, const tow_store_options *, tow_store **))
{
    tow_store_options options = TOW_STORE_OPTIONS_INIT;
    const char *where;
    Py_ssize_t size;
    tow_store *store;
    StoreCall call;
    if (!PyArg_ParseTuple(args, "yz#dz#ii", &where, &options.token, &size, &options.timeout,
                          &options.ucx_fallback, &size, &options.allow_anyone, &options.encrypt) ||
        log_follow_level() < 0)
        return NULL;
    store_call_begin(&call);
    tow_status status = how(where, &options, &store);
    return store_call_end(&call, status) < 0 ? NULL : store_wrap(store);
}

static PyObject *open_store(PyObject *module UNUSED, PyObject *args)
{
    return start(args, tow_store_open);
}

static PyObject *serve_store(PyObject *module UNUSED, PyObject *args)
{
    return start(args, tow_store_serve);
}

static PyObject *bridge_store(PyObject *module UNUSED, PyObject *adapter)
{
    tow_store *store;
    tow_status status = bridge_create(adapter, &store);
    return status == TOW_OK ? store_wrap(store) : raise_status(status);
}

PyMethodDef store_functions[] = {
    {"_open_store", open_store, METH_VARARGS,
     "_open_store($module, url, token, timeout, ucx_fallback, allow_anyone, encrypt, /)\n--\n\n"},
    {"_serve_store", serve_store, METH_VARARGS,
     "_serve_store($module, address, token, timeout, ucx_fallback, allow_anyone, encrypt, "
     "/)\n--\n\n"},
    {"_bridge_store", bridge_store, METH_O, "_bridge_store($module, adapter, /)\n--\n\n"},
    {"_stop_bridges", bridge_stop, METH_NOARGS, "_stop_bridges($module, /)\n--\n\n"},
    {0},
};

static PyMethodDef methods[] = {
    {"set", METHOD(store_set), METH_VARARGS, "set($self, key, value, ttl, /)\n--\n\n"},
    {"get", METHOD(store_get), METH_VARARGS, "get($self, key, timeout, /)\n--\n\n"},
    {"get_many", METHOD(store_get_many), METH_VARARGS, "get_many($self, keys, /)\n--\n\n"},
    {"set_many", METHOD(store_set_many), METH_VARARGS,
     "set_many($self, keys, values, ttl, /)\n--\n\n"},
    {"add", METHOD(store_add), METH_VARARGS, "add($self, key, n, /)\n--\n\n"},
    {"swap", METHOD(store_swap), METH_VARARGS, "swap($self, key, expected, value, ttl, /)\n--\n\n"},
    {"delete", METHOD(store_delete), METH_O, "delete($self, key, /)\n--\n\n"},
    {"keys", METHOD(store_keys), METH_O, "keys($self, prefix, /)\n--\n\n"},
    {"prefixed", METHOD(store_prefixed), METH_O, "prefixed($self, prefix, /)\n--\n\n"},
    {"close", METHOD(store_close), METH_NOARGS, "close($self, /)\n--\n\n"},
    {"url", METHOD(store_url), METH_NOARGS, "url($self, /)\n--\n\n"},
    {0},
};

PyTypeObject StoreType = {
    STATIC_TYPE,
    .tp_name = "towline._core._Store",
    .tp_doc = "A reference to a tow_store.",
    .tp_basicsize = sizeof(Store),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)store_dealloc,
    .tp_methods = methods,
};
