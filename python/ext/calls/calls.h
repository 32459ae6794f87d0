/* What the files of this folder share. */
#ifndef TOWLINE_EXT_CALLS_H
#define TOWLINE_EXT_CALLS_H

#include "ext.h"

/* Each ends with an empty entry. */
extern PyMethodDef calling_methods[], object_methods[], node_object_methods[], serving_methods[],
    serving_functions[], plain_functions[], object_functions[];

PyObject *encode_object(PyObject *module, PyObject *object);
PyObject *decode_object(PyObject *module, PyObject *data);

/* What the message of a successful op holds. */
PyObject *object_of(Op *op);

/* Makes the current exception the outcome of an op whose result could not be made. Returns NULL. */
PyObject *fail_after_all(Op *op);

/* Starts `op`, which is new, as op_started() does. `buffer` may be NULL. */
PyObject *start_call(Op *op, Peer *peer, PyObject *name, uint64_t tag, PyObject *buffer, bool tell,
                     const tow_op_options *options);

typedef struct ActorCall {
    Op op;
    PyObject *connection, *serial; /* For towline.actors._cycles. */
    PyObject *awaiter;             /* While it runs as a coroutine. */
    PyObject *loop;                /* On which it got its first callback. */
    PyObject *callback, *context;  /* While it is in a batch. */
    double wasted;                 /* If it is first in a batch: seconds of vain spinning. */
} ActorCall;

extern PyTypeObject ActorCallType;

int actor_calls_init(PyObject *module);
PyObject *batch_add_done_callback(ActorCall *call, FAST_ARGUMENTS);
PyObject *batch_get_blocking(PyObject *call, void *closure);
PyObject *batch_remove_done_callback(ActorCall *call, PyObject *function);

/* A call's name, borrowed from `value`. */
const char *parse_call_name(PyObject *value);

/* A writable memoryview of what the library has allocated for a successful op. */
PyObject *view_of_data(Op *op);

/* For private functions, which take only positional arguments. */
int check_count(Py_ssize_t given, Py_ssize_t wanted);

#endif
