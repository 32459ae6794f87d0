/* The iterator behind one `await op`.
 *
 * It drives the op on the caller's thread while the library finds that worthwhile. Then it parks:
 * it yields the op as a future, and the loop's watcher (watcher.c) wakes the task. When the task's
 * time slice has run out, it yields None instead, which lets the loop run one iteration.
 *
 * An exception that is thrown in abandons the op, and is raised only once the op has ended. */
#include "ext.h"

/* This is longer than tow_op_spin() goes on when it finds no work. So a spin that uses all of its
 * time was moving bytes, and is resumed after a yield rather than parked. */
#define MIN_SPIN_SECONDS 100e-6

typedef enum AwaiterState { FRESH, YIELDED, PARKED } AwaiterState;

typedef struct Awaiter {
    PyObject ob_base;
    Op *op;
    PyObject *held; /* The exception that was thrown in; without an op, the value to give. */
    AwaiterState state;
    unsigned interrupts; /* The op's `interrupts` when the task parked. */
    uint64_t iteration;
} Awaiter;

static Freelist freelist;

static PyObject *make(Op *op, PyObject *value)
{
    Awaiter *self = freelist_take(&freelist, &AwaiterType);
    if (!self)
        return NULL;
    self->op = (Op *)Py_XNewRef(op);
    self->held = Py_XNewRef(value);
    self->state = FRESH;
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

PyObject *awaiter_new(Op *op)
{
    return make(op, NULL);
}

PyObject *awaiter_ready(PyObject *value)
{
    return make(NULL, value);
}

/* Handles a failure of the await itself. The loop may be unusable, so this blocks until the op has
 * ended and its buffer is free. */
static PySendResult fail_await(Awaiter *self)
{
    PyObject *exception = take_exception();
    self->state = FRESH;
    op_abandon(self->op);
    op_wait_out(self->op);
    raise_object(exception);
    return PYGEN_ERROR;
}

/* A task whose future refuses a callback is never woken, so what could fail is done beforehand. */
static PySendResult park(Awaiter *self, PyObject **out)
{
    PyObject *loop = running_loop();
    bool ready = loop && (loop == Py_None || watcher_prepare(loop) == 0);
    Py_XDECREF(loop);
    *out = NULL;
    if (!ready)
        return fail_await(self);
    self->state = PARKED;
    self->interrupts = self->op->state.interrupts;
    *out = Py_NewRef(self->op);
    return PYGEN_NEXT;
}

static PySendResult yield_to_loop(Awaiter *self, PyObject **out)
{
    self->state = YIELDED;
    self->iteration = time_slice_yield();
    *out = Py_NewRef(Py_None);
    return PYGEN_NEXT;
}

static PySendResult finish(Awaiter *self, PyObject **out)
{
    self->state = FRESH;
    if (self->held) {
        PyObject *exception = self->held;
        self->held = NULL;
        *out = raise_object(exception);
    } else {
        *out = op_result(self->op);
    }
    return *out ? PYGEN_RETURN : PYGEN_ERROR;
}

/* An op that is known to be done must not suspend its task. asyncio relies on that: shield()
 * returns a done future unwrapped. */
static PySendResult drive(Awaiter *self, PyObject **out)
{
    if (self->op->state.status != TOW_PENDING)
        return finish(self, out);
    double start = clock_now(), seconds;
    if (time_slice_left(start, &seconds) < 0)
        return fail_await(self);
    if (seconds <= 0 && self->state == FRESH)
        return yield_to_loop(self, out);
    if (op_settle(self->op))
        return finish(self, out);
    seconds = seconds > MIN_SPIN_SECONDS ? seconds : MIN_SPIN_SECONDS;
    time_slice_note_spin(self->op);
    WITHOUT_GIL(tow_op_spin(self->op->state.op, seconds));
    if (op_settle(self->op))
        return finish(self, out);
    return clock_now() - start < seconds ? park(self, out) : yield_to_loop(self, out);
}

/* If asyncio cancelled the op while the task was parked, the task must get a CancelledError,
 * however the op then ended. */
static int resume(Awaiter *self)
{
    if (self->state == PARKED && self->interrupts != self->op->state.interrupts && !self->held) {
        self->held = future_make_cancelled_error(self->op, NULL);
        if (!self->held)
            return -1;
    }
    time_slice_resume(self->state == YIELDED ? self->iteration : 0);
    return 0;
}

static PySendResult finish_or_park(Awaiter *self, PyObject **out)
{
    return op_settle(self->op) ? finish(self, out) : park(self, out);
}

static PySendResult awaiter_send(Awaiter *self, PyObject *sent UNUSED, PyObject **out)
{
    *out = NULL;
    if (!self->op) {
        *out = Py_NewRef(self->held ? self->held : Py_None);
        return PYGEN_RETURN;
    }
    if (self->state != FRESH && resume(self) < 0)
        return PYGEN_ERROR;
    return self->state == PARKED ? finish_or_park(self, out) : drive(self, out);
}

/* A result may be a tuple or an exception, which PyErr_SetObject() would take apart. */
static PyObject *as_iteration(PySendResult how, PyObject *value)
{
    if (how != PYGEN_RETURN)
        return value;
    PyObject *stop = PyObject_CallOneArg(PyExc_StopIteration, value);
    Py_DECREF(value);
    return raise_object(stop);
}

/* From Python 3.12 `await` comes here, where None can be returned without an exception. */
static PyObject *awaiter_next(Awaiter *self)
{
    PyObject *value;
    PySendResult how = awaiter_send(self, Py_None, &value);
    if (how != PYGEN_RETURN || value != Py_None)
        return as_iteration(how, value);
    Py_DECREF(value);
    return NULL;
}

static PyObject *awaiter_send_method(Awaiter *self, PyObject *sent)
{
    PyObject *value;
    PySendResult how = awaiter_send(self, sent, &value);
    return as_iteration(how, value);
}

static PyObject *thrown_exception(PyObject *arguments)
{
    PyObject *kind, *value = Py_None, *traceback = NULL;
    if (!PyArg_UnpackTuple(arguments, "throw", 1, 3, &kind, &value, &traceback))
        return NULL;
    if (PyExceptionInstance_Check(kind))
        return Py_NewRef(kind);
    if (!PyExceptionClass_Check(kind))
        return PyErr_Format(PyExc_TypeError, "throw() needs an exception, not %R", kind);
    PyErr_SetObject(kind, value);
    return take_exception();
}

static PyObject *awaiter_close(Awaiter *self, PyObject *unused UNUSED)
{
    if (self->op && self->state != FRESH) {
        self->state = FRESH;
        op_abandon(self->op);
        op_wait_out(self->op);
    }
    Py_RETURN_NONE;
}

/* A task also throws in the op's own exception; abandoning an op that has failed does nothing. */
static PyObject *awaiter_throw(Awaiter *self, PyObject *arguments)
{
    PyObject *exception = thrown_exception(arguments), *value;
    if (!exception || !self->op || self->state == FRESH)
        return raise_object(exception);
    if (exception != self->op->state.outcome)
        Py_XSETREF(self->held, Py_NewRef(exception));
    Py_DECREF(exception);
    if (resume(self) < 0)
        return NULL;
    op_abandon(self->op);
    PySendResult how = finish_or_park(self, &value);
    return as_iteration(how, value);
}

static int awaiter_traverse(Awaiter *self, visitproc visit, void *arg)
{
    Py_VISIT(self->op);
    Py_VISIT(self->held);
    return 0;
}

static void awaiter_dealloc(Awaiter *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->op);
    Py_XDECREF(self->held);
    freelist_give(&freelist, self);
}

static PyMethodDef methods[] = {
    {"send", METHOD(awaiter_send_method), METH_O, NULL},
    {"throw", METHOD(awaiter_throw), METH_VARARGS, NULL},
    {"close", METHOD(awaiter_close), METH_NOARGS, NULL},
    {0},
};

static PyAsyncMethods async_methods = {
    .am_await = PyObject_SelfIter,
    .am_send = (sendfunc)awaiter_send,
};

PyTypeObject AwaiterType = {
    STATIC_TYPE,
    .tp_name = "towline._core._Awaiter",
    .tp_basicsize = sizeof(Awaiter),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_dealloc = (destructor)awaiter_dealloc,
    .tp_traverse = (traverseproc)awaiter_traverse,
    .tp_as_async = &async_methods,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)awaiter_next,
    .tp_methods = methods,
};
