/* Time slices, by which tasks share an event loop when their awaits need not suspend.
 *
 * The first await in an iteration of this thread's loop schedules on_next_iteration(). That is the
 * only call into asyncio, however many awaits follow. The awaits of one iteration get one
 * millisecond together, which is split evenly among as many tasks as ran in the iteration
 * before. */
#include "ext.h"

#include <time.h>

#define ITERATION_SECONDS 1e-3

typedef struct Iteration {
    uint64_t serial;  /* 0 until the iteration's first await. */
    double deadline;  /* The end of the running task's slice. */
    unsigned tasks;   /* How many have had a slice. */
    unsigned earlier; /* `tasks` of the previous iteration. */
    bool yielded;     /* A task will go on awaiting in the next iteration. */
} Iteration;

static _Thread_local Iteration this_iteration;

double clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + ((double)now.tv_nsec * 1e-9);
}

static void start_slice(double now)
{
    unsigned tasks = ++this_iteration.tasks, earlier = this_iteration.earlier;
    this_iteration.deadline = now + ITERATION_SECONDS / (tasks > earlier ? tasks : earlier);
}

/* After a spin, a node's background thread stays idle for a while. Parked ops depend on that
 * thread, so it is told to take over unless a task will spin again. */
static void finish_iteration(void)
{
    if (!this_iteration.yielded && watchers_are_waiting())
        nodes_hand_over(&this_iteration);
    this_iteration = (Iteration){.earlier = this_iteration.tasks};
}

static PyObject *on_next_iteration(PyObject *self UNUSED, PyObject *serial)
{
    if (PyLong_AsUnsignedLongLong(serial) == this_iteration.serial)
        finish_iteration();
    Py_RETURN_NONE;
}

static int schedule_end(PyObject *loop, uint64_t serial)
{
    static PyMethodDef definition = {"on_next_iteration", on_next_iteration, METH_O, NULL};
    static PyObject *function;
    if (!function)
        function = PyCFunction_New(&definition, NULL);
    PyObject *argument = function ? PyLong_FromUnsignedLongLong(serial) : NULL;
    int outcome = argument ? loop_call_soon(loop, function, argument, Py_None) : -1;
    Py_XDECREF(argument);
    return outcome;
}

/* Without a running loop no other task can run, so no iteration is tracked. */
static int check_loop(double now)
{
    static uint64_t serials;
    PyObject *loop = running_loop();
    if (!loop)
        return -1;
    int outcome = 0;
    if (loop == Py_None) {
        this_iteration = (Iteration){.deadline = now + ITERATION_SECONDS};
    } else if (this_iteration.serial == 0) {
        this_iteration.serial = ++serials;
        start_slice(now);
        outcome = schedule_end(loop, this_iteration.serial);
    }
    Py_DECREF(loop);
    return outcome;
}

int time_slice_left(double now, double *seconds)
{
    const Iteration *current = &this_iteration;
    if ((current->serial == 0 || now >= current->deadline) && check_loop(now) < 0)
        return -1;
    *seconds = current->deadline - now;
    return 0;
}

uint64_t time_slice_yield(void)
{
    this_iteration.yielded = true;
    return this_iteration.serial;
}

void time_slice_resume(uint64_t iteration)
{
    /* The task has resumed although on_next_iteration() never ran, so the iteration that is
     * recorded belongs to an earlier loop. */
    if (iteration != 0 && iteration == this_iteration.serial)
        finish_iteration();
    if (this_iteration.serial != 0)
        start_slice(clock_now());
}

/* NOLINTNEXTLINE(misc-no-recursion): gathers nest only so deep. */
void time_slice_note_spin(Op *op)
{
    if (op->state.node) {
        op->state.node->spinner = &this_iteration;
        return;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(op->state.members); i++)
        time_slice_note_spin((Op *)PyTuple_GET_ITEM(op->state.members, i));
}
