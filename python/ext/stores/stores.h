/* Stores and directories, for the files of the extension. */
#ifndef TOWLINE_EXT_STORES_H
#define TOWLINE_EXT_STORES_H

#include "ext.h"

#include <towline/store.h>

/* Gives a reference to the store behind `object`: one of ours, a subclass of towline.Store, or
 * anything with set(), get() and add(), such as a store of torch's. NULL with an exception set.
 *
 * Its calls take the GIL when they need it, from any thread. Releasing it may wait for a server, so
 * do that without the GIL. */
tow_store *store_from_object(PyObject *object);

/* A stretch of store calls on behalf of Python. */
typedef struct StoreCall {
    struct StoreCall *outer;
    PyThreadState *thread;
    PyObject *exception; /* From a signal handler, or from the last method written in Python. */
    tow_status status;   /* What the library was told of that exception. */
} StoreCall;

/* Releases the GIL. Until store_call_end(), this thread's store calls answer Ctrl-C, by failing
 * with TOW_CANCELLED. */
void store_call_begin(StoreCall *call);

/* Takes the GIL again. Unless `status` is TOW_OK, raises and returns -1: the exception that caused
 * the failure, if there is one, and otherwise this thread's last error. */
int store_call_end(StoreCall *call, tow_status status);

/* bridge.c */

/* Makes a store of a towline._stores.adapter.Adapter. */
tow_status bridge_create(PyObject *adapter, tow_store **store);

/* From now on, only threads that Python knows call into it. */
PyObject *bridge_stop(PyObject *module, PyObject *unused);
void bridge_after_fork(void);

/* store.c and directory.c */

extern PyTypeObject StoreType, DirectoryType, ChangesType;
extern PyMethodDef store_functions[], directory_functions[], join_methods[];

/* Takes over the reference to `store`, even if it fails. */
PyObject *store_wrap(tow_store *store);

typedef struct Batch {
    size_t count;
    const char *const *keys;
    const tow_bytes *values;
} Batch;

/* Copies the values of a Batch into a list, with None for those that are absent. Suits "O&". */
PyObject *list_of_values(void *argument);

/* Frees `bytes`. */
PyObject *bytes_from_store(tow_bytes bytes);

#endif
