/* What the files of the extension share.
 *
 * Unless it says otherwise, a function needs the GIL, and reports a failure in CPython's way: NULL
 * or -1 with an exception set. */
#ifndef TOWLINE_EXT_H
#define TOWLINE_EXT_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <towline/towline.h>

#define UNUSED __attribute__((unused))
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define FAST_KEYWORDS (METH_FASTCALL | METH_KEYWORDS)
#define FAST_ARGUMENTS PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames
#define STATIC_TYPE .ob_base = {PyObject_HEAD_INIT(NULL) 0}
#define WITHOUT_GIL(statement)                                                                     \
    do {                                                                                           \
        PyThreadState *saved_thread = PyEval_SaveThread();                                         \
        statement;                                                                                 \
        PyEval_RestoreThread(saved_thread);                                                        \
    } while (0)

/* Keeps dead objects of one garbage-collected type for reuse. */
typedef struct Freelist {
    size_t count;
    PyObject *items[256];
} Freelist;

/* The object is untracked, and its fields are undefined. */
static inline void *freelist_take(Freelist *list, PyTypeObject *type)
{
    if (list->count == 0)
        return PyObject_GC_New(PyObject, type);
    return PyObject_Init(list->items[--list->count], type);
}

static inline void freelist_give(Freelist *list, void *object)
{
    if (list->count < sizeof list->items / sizeof(PyObject *))
        list->items[list->count++] = object;
    else
        PyObject_GC_Del(object);
}

/* module.c */

/* Is incremented in the child of a fork, so that objects can tell that they were inherited. */
extern unsigned fork_count;

#define INHERITED_TEXT "it belongs to the parent process: after a fork, make a new Node"

/* An attribute of one of the package's private modules, which is imported if need be. */
PyObject *helper(const char *module, const char *name);

/* Calls such an attribute. `format` is Py_BuildValue()'s, in parentheses. */
PyObject *call_helper(const char *module, const char *name, const char *format, ...);

/* Gives a type further methods. */
int add_methods(PyTypeObject *type, PyMethodDef *methods);

/* Each folder adds its own types and functions to the module. */
int calls_init(PyObject *module);
int groups_init(PyObject *module);
int regions_init(PyObject *module);
int stores_init(PyObject *module);
int weights_init(PyObject *module);

/* arguments.c */

/* clang-format off */
#define NAME_TABLE(X)                                                                              \
    X(abort) X(address) X(algorithm) X(blocks) X(buffer) X(call_soon) X(color) X(context)          \
    X(counts) X(data) X(discard) X(dtype) X(expected) X(fn) X(handler) X(into) X(keep) X(key)      \
    X(mask) X(msg) X(name) X(notify) X(offset) X(op) X(ops) X(out) X(rank) X(recv_counts)          \
    X(retry) X(root) X(send_counts) X(size) X(space) X(stream) X(tag) X(target) X(timeout)         \
    X(value) X(wait) X(writable) X(label) X(quorum) X(is_running)

typedef enum Name {
    NO_NAME,
#define NAME_CODE(name) NAME_##name,
    NAME_TABLE(NAME_CODE)
#undef NAME_CODE
    NAME_COUNT
} Name;
/* clang-format on */

/* Interned. */
extern PyObject *names[NAME_COUNT];

enum { MAX_PARAMETERS = 7 };

typedef struct Signature {
    const char *function;
    int required;   /* How many of the first parameters must be given. */
    int positional; /* How many of them may be given by position. */
    Name parameters[MAX_PARAMETERS];
} Signature;

int arguments_init(void);

/* Fills `values` with borrowed references, and with NULL for what was not given. */
int parse_arguments(const Signature *signature, FAST_ARGUMENTS, PyObject *values[MAX_PARAMETERS]);

/* These leave their output alone when `value` is NULL. */
int parse_u64(PyObject *value, const char *name, uint64_t *number);
int parse_timeout(PyObject *value, tow_op_options *options);
int parse_flag(PyObject *value, uint64_t flag, tow_op_options *options);

/* The `tag=` and `mask=` of a receive or a probe. */
int parse_match(PyObject *tag_value, PyObject *mask_value, uint64_t *tag, uint64_t *mask);

/* For the methods whose only parameter is `timeout`, and for those that also have `abort`. */
int parse_only_timeout(const char *function, FAST_ARGUMENTS, tow_op_options *options);
int parse_close(FAST_ARGUMENTS, tow_op_options *options);

/* A string of the library's, which may hold any bytes; None for NULL. */
PyObject *text_or_none(const char *text);

/* doctor.c */

PyObject *doctor_examine(PyObject *module, PyObject *args);

/* system.c */

PyObject *system_memfd_create(PyObject *module, PyObject *name);
PyObject *system_pidfd_open(PyObject *module, PyObject *process);

/* errors.c */

int errors_init(PyObject *module);

/* Borrowed. */
PyObject *error_class(tow_status status);

/* Raises the failure of this thread's last call into the library. Returns NULL. */
PyObject *raise_status(tow_status status);
PyObject *raise_with_errno(tow_status status, int number);

/* Raises `exception`, taking over the reference; NULL means that one is set already. */
PyObject *raise_object(PyObject *exception);

/* Clears the current exception and returns it. */
PyObject *take_exception(void);

/* buffer_hold.c */

/* Holds the memory of a buffer, or of a list of them, in place. It may be moved by assignment. */
typedef struct BufferHold {
    size_t count;
    Py_buffer *several; /* NULL unless the buffer is a list. */
    Py_buffer one;
} BufferHold;

/* The same memory as the library wants it described. */
typedef struct Parts {
    tow_buffer *items;
    size_t count;
    tow_buffer one;
} Parts;

/* On success the caller frees `parts`, once the library has read them. */
int hold_take(BufferHold *hold, PyObject *buffer, bool writable, Parts *parts);
void hold_release(BufferHold *hold);
int hold_traverse(const BufferHold *hold, visitproc visit, void *arg);

/* A checksum of the addresses and sizes. */
uint64_t hold_fingerprint(const BufferHold *hold);

static inline void parts_free(Parts *parts)
{
    if (parts->items != &parts->one)
        PyMem_Free(parts->items);
}

/* buffer.c, numpy.c, dlpack.c and gpu.c: of a view, they fill in at least `obj`, `buf` and `len`.
 * For one of GPU memory, they return ON_GPU rather than 0. */

enum { ON_GPU = 1 };

int view_take(Py_buffer *view, PyObject *buffer, bool writable);
PyObject *buffer_from_address(PyObject *module, FAST_ARGUMENTS);

/* Each raises an error that says how to mend the argument, and returns -1. */
int refuse_strided(PyObject *buffer);
int refuse_read_only(PyObject *buffer);
int refuse_objects(void);

/* Serves a plain, contiguous array of a dtype that was seen before; otherwise returns false. */
bool numpy_quick_view(Py_buffer *view, PyObject *buffer, bool writable);
bool numpy_owns(PyObject *buffer);
int numpy_check_dtype(PyObject *buffer);

int dlpack_view(Py_buffer *view, PyObject *buffer, bool writable);

/* storage.c */
int storage_init(PyObject *module);

extern PyTypeObject GpuViewType;

/* Takes over `view->obj`, even if it fails. `stream` is an int, or NULL for the default one. */
int gpu_view(Py_buffer *view, PyObject *stream);
int gpu_interface_view(Py_buffer *view, PyObject *buffer, bool writable);
int gpu_bytes_view(Py_buffer *view, PyObject *bytes);

/* Completes the parts of those views that are of GPU memory. The views own the events. */
int gpu_describe(const Py_buffer *views, tow_buffer *parts, size_t count);

PyObject *gpu_idle_stream(PyObject *module, PyObject *device);

/* bytes.c */

extern PyTypeObject BytesType;

/* Takes over memory from tow_cuda_allocate(), even if it fails. */
PyObject *bytes_adopt(tow_buffer allocated);
PyObject *bytes_allocate_on_gpu(PyObject *module, PyObject *args);
PyObject *bytes_trim_gpu(PyObject *module, PyObject *args);

/* Of an object of BytesType. The object owns the event. */
tow_buffer bytes_buffer(PyObject *bytes);

/* A copy, for which it waits, and first for the buffer's stream. */
PyObject *bytes_from_gpu(tow_buffer buffer);

/* node.c, nodes.c, peer.c and listener.c */

typedef struct Node {
    PyObject ob_base;
    tow_node *node;
    struct Node *next, **link; /* In the list of this process's nodes. */
    const void *spinner;       /* The thread that last spun on it without a hand-over. */
    bool closed;
    PyObject *region_holds; /* A set of RegionHold objects, or NULL. */
    PyObject *weak_references;
} Node;

typedef struct Peer {
    PyObject ob_base;
    tow_peer *peer;
    Node *node;
    PyObject *weak_references;
} Peer;

extern PyTypeObject NodeType, PeerType, ListenerType;

/* Lets go of the buffers of a closed node's regions. */
void region_holds_release(Node *node);

void nodes_add(Node *node);
void nodes_remove(Node *node);
void nodes_hand_over(const void *spinner);
void nodes_close_all(void);
void nodes_after_fork(void);

/* Raises Closed if the node came through a fork: for the library's calls that cannot fail. */
int nodes_check_own(const Node *node);

/* The one Python object of a peer or a listener. They borrow the C object. */
PyObject *peer_wrap(Node *node, tow_peer *peer);
PyObject *listener_wrap(Node *node, tow_listener *listener);

/* stats.c */

PyObject *stats_of_node(tow_node *node);
PyObject *stats_of_group(tow_group *group);
PyObject *stats_of_peer(tow_peer *peer);

/* closing.c: `with` and `async with`, for any object whose close() gives an Op. */

PyObject *closing_enter(PyObject *self, PyObject *unused);
PyObject *closing_exit(PyObject *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *closing_aenter(PyObject *self, PyObject *unused);
PyObject *closing_aexit(PyObject *self, PyObject *const *args, Py_ssize_t nargs);

/* clang-format off */
#define CLOSING_METHODS                                                                            \
    {"__enter__", closing_enter, METH_NOARGS, "__enter__($self, /)\n--\n\nGives this object."},    \
    {"__exit__", METHOD(closing_exit), METH_FASTCALL,                                              \
     "__exit__($self, kind, error, traceback, /)\n--\n\nCloses it, and waits."},                   \
    {"__aenter__", closing_aenter, METH_NOARGS, "__aenter__($self, /)\n--\n\nGives this object."}, \
    {"__aexit__", METHOD(closing_aexit), METH_FASTCALL,                                            \
     "__aexit__($self, kind, error, traceback, /)\n--\n\nCloses it."}
/* clang-format on */

/* op.c, outcome.c and gather.c */

struct Op;

typedef struct OpClass {
    const char *name;
    PyObject *(*result)(struct Op *op); /* Makes the result of a success. NULL means None. */
} OpClass;

typedef const OpClass *OpKind;

extern const OpClass OP_SEND[1], OP_RECV[1], OP_FLUSH[1], OP_CONNECT[1], OP_ACCEPT[1], OP_CLOSE[1],
    OP_CLOSED[1], OP_GATHER[1], OP_FIRST[1];

typedef struct OpState {
    tow_op *op;
    OpKind kind;
    tow_status status;     /* TOW_PENDING until the op is settled. */
    unsigned fork_count;   /* The global `fork_count` when the op started. */
    unsigned interrupts;   /* How many of asyncio's cancels it has accepted. */
    unsigned char depth;   /* Of gathers within gathers. */
    bool abandoned;        /* Its waiter has left: undo it, if it succeeds. */
    bool delivered;        /* The program has the outcome, so there is nothing to undo or to log. */
    bool only_log_failure; /* A failure is logged, and the result is None all the same. */
    bool reported;         /* Its failure is not logged, since a gather reports it. */
    bool fallible;         /* Making its result can fail, as unpickling can. */
    bool finalized;        /* The collector has finalized it, so it may not enter the freelist. */
    uint64_t fingerprint;  /* hold_fingerprint() of a settled receive's buffer. */
    Node *node;            /* NULL for an op that has members. */
    PyObject *members;     /* The tuple of ops that gather() or first() was given. */
    PyObject *into;        /* A receive's buffer, as it was given. */
    PyObject *payload;     /* Owns `op`, once a message's bytes have been handed out. */
    PyObject *outcome;     /* The result or the exception, once it has been asked for. */
    PyObject *subject;     /* Whatever else its kind needs in order to make the result. */
    PyObject *gpu_tail;    /* The end of an object's message, while the object is being made. */
    PyObject *cancel_message;
    PyObject *idle_loop;       /* The loop that asked for it while none was running. */
    const void *wait_for_task; /* The task that waits in asyncio.wait_for(). Only compared. */
    PyObject *weak_references;
} OpState;

typedef struct Op {
    PyObject ob_base;
    OpState state;
    BufferHold hold;
    BufferHold second; /* Of an op that has two buffers. */
} Op;

extern PyTypeObject OpType;

/* Make an op, have the library fill in `state.op`, and pass its status to op_started(), which
 * returns the op or drops it. */
Op *op_new(Node *node, OpKind kind);
PyObject *op_started(Op *op, tow_status status);

/* For a type that begins with an Op. */
void op_init(Op *op, Node *node, OpKind kind);

/* After `seconds` it raises TimeoutError, and the op runs on. */
PyObject *op_wait(Op *op, double seconds);

/* The attribute `_asyncio_future_blocking`, by which asyncio knows a future. */
PyObject *op_get_blocking(PyObject *op, void *closure);
int op_set_blocking(PyObject *op, PyObject *value, void *closure);

/* Blocks until the op is settled, whatever signals come. */
void op_wait_out(Op *op);

/* Returns whether the op has ended; if so, its buffer has been let go. Never fails. */
bool op_settle(Op *op);

/* For a waiter that is interrupted: cancels the op, and undoes it if it succeeds or has succeeded
 * without being delivered. Returns false if the op had ended and its outcome stands. No exception
 * may be set. */
bool op_abandon(Op *op);

/* Both need a settled op. op_exception() gives None for a success. */
PyObject *op_result(Op *op);
PyObject *op_exception(Op *op);

/* Takes over the library's op and the buffer holds from an Op that is being freed. */
void orphan_adopt(Op *op);

PyObject *gather_start(PyObject *module, FAST_ARGUMENTS);
void gather_settle(Op *gather);
bool gather_undo(Op *gather);
PyObject *gather_results(Op *gather);
PyObject *first_start(PyObject *module, FAST_ARGUMENTS);
PyObject *first_result(Op *first);

/* The member whose failure is the gather's, or NULL. Borrowed. */
Op *gather_failed_member(Op *gather);

/* message.c and transfer.c */

extern PyTypeObject MessageType, PayloadType;

/* `data` is what Message.data gives, or a payload. */
PyObject *message_new(Node *node, const tow_message *message, PyObject *data);

/* Takes over `op`, a successful receive without a buffer, unless it fails. */
PyObject *payload_new(tow_op *op);

/* Without a peer, these work on the whole node. */
PyObject *transfer_send(Node *node, tow_peer *peer, FAST_ARGUMENTS);
PyObject *transfer_recv(Node *node, tow_peer *peer, FAST_ARGUMENTS);
PyObject *transfer_probe(Node *node, tow_peer *peer, FAST_ARGUMENTS);
PyObject *transfer_flush(Node *node, tow_peer *peer, FAST_ARGUMENTS);

/* awaiter.c, time_slice.c, future.c and watcher.c */

extern PyTypeObject AwaiterType, CompletionQueueType, WatcherType;

PyObject *awaiter_new(Op *op);

/* An awaitable that gives `value` at once. */
PyObject *awaiter_ready(PyObject *value);

/* Seconds on the monotonic clock. */
double clock_now(void);

/* Stores how many seconds are left of the running task's time slice. */
int time_slice_left(double now, double *seconds);

/* Notes that a task yields None to its loop. Returns the iteration, for time_slice_resume(). */
uint64_t time_slice_yield(void);

/* Notes that a task runs again. `iteration` is 0 if it waited for an op rather than yielded. */
void time_slice_resume(uint64_t iteration);

/* Notes that this thread is about to drive the op's nodes. */
void time_slice_note_spin(Op *op);

/* This thread's running loop, or None. */
PyObject *running_loop(void);

/* loop.call_soon(function, argument, context=context) */
int loop_call_soon(PyObject *loop, PyObject *function, PyObject *argument, PyObject *context);

PyObject *future_cancel(Op *op, FAST_ARGUMENTS);
PyObject *future_cancelled(Op *op, PyObject *unused);
PyObject *future_get_loop(Op *op, PyObject *unused);
PyObject *future_add_done_callback(Op *op, FAST_ARGUMENTS);
PyObject *future_remove_done_callback(Op *op, PyObject *function);
PyObject *future_make_cancelled_error(Op *op, PyObject *unused);

/* Gives `loop` its watcher, which needs a descriptor, so that watcher_add() will need none. */
int watcher_prepare(PyObject *loop);

/* Has `loop` call `function(op)` in `context`, once the op has ended. */
int watcher_add(PyObject *loop, Op *op, PyObject *function, PyObject *context);

/* Whether such a call has yet to be scheduled. Never fails. */
bool watcher_has(PyObject *loop, Op *op);

/* Returns how many calls it took back. */
Py_ssize_t watcher_remove(PyObject *loop, Op *op, PyObject *function);

/* For each op that `loop` watches, a list of (function, op, context). */
PyObject *watcher_list(PyObject *module, PyObject *loop);

bool watchers_are_waiting(void);

/* calls/actor.c */

/* If `op` is a call to an actor, adds to its new PeerLost why the actor's process died. */
int actor_call_explain_loss(Op *op, PyObject *exception);

/* callbacks.c */

void callbacks_init(void);

/* Runs `function` on a callback thread, with the GIL, once the op has ended. If it looks at the op,
 * the caller keeps that alive. */
int callbacks_add(tow_op *op, tow_callback function, void *context);

bool callbacks_run_here(void);

/* For a callback that waits: later ones may start before it returns. */
void callbacks_let_others_run(void);

/* Has the callback thread call log_drain(). Any thread, without the GIL. */
void callbacks_wake(void);

/* Stops the callback threads permanently, as the interpreter exits. */
void callbacks_stop(void);
bool callbacks_stopped(void);

void callbacks_after_fork(void);

/* calls/serving.c: raises if this thread runs a plain handler, and the op waits for that handler.
 */
int serving_check_wait(Op *op);

/* log.c */

/* Tells the library which records the logger now wants. That runs Python code, in which a signal's
 * handler may raise, so the caller must pass a failure on or Ctrl-C would be lost. */
int log_follow_level(void);
PyObject *log_echo(PyObject *module, PyObject *args);

/* None of the others raises. */
void log_drain(void);

/* Logs that an op failed and nobody looked, unless the program itself ended it. */
void log_unseen_failure(tow_op *op, OpKind kind);

/* Logs and clears the current exception. */
void log_callback_failure(PyObject *function);

void log_after_fork(void);

#endif
