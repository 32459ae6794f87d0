/* Sharing an event loop when awaits need not suspend.
 *
 * A turn is one round of this thread's loop. The first await in it asks the loop to call end_turn()
 * next time round; that is the only call into asyncio, however many awaits follow. A turn has one
 * millisecond, which is split evenly among as many tasks as ran in the turn before. */
#include "ext.h"

#include <time.h>

#define TURN_SECONDS 1e-3

typedef struct Turn {
    uint64_t serial;  /* 0 between turns. */
    double deadline;  /* Of the task that is running. */
    unsigned tasks;   /* That have had a share of this turn. */
    unsigned earlier; /* The same, of the last turn. */
    bool yielded;     /* A task will go on awaiting in the next turn. */
} Turn;

static _Thread_local Turn turn;

double clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + ((double)now.tv_nsec * 1e-9);
}

static void give_share(double now)
{
    turn.tasks++;
    turn.deadline = now + TURN_SECONDS / (turn.tasks > turn.earlier ? turn.tasks : turn.earlier);
}

/* A spin keeps the background thread away for a while, which parked ops would have to sit out. */
static void close_turn(void)
{
    if (!turn.yielded && watchers_are_waiting())
        nodes_hand_over(&turn);
    turn = (Turn){.earlier = turn.tasks};
}

static PyObject *end_turn(PyObject *self UNUSED, PyObject *serial)
{
    if (PyLong_AsUnsignedLongLong(serial) == turn.serial)
        close_turn();
    Py_RETURN_NONE;
}

static int schedule_end(PyObject *loop, uint64_t serial)
{
    static PyMethodDef definition = {"end_turn", end_turn, METH_O, NULL};
    static PyObject *function;
    if (!function)
        function = PyCFunction_New(&definition, NULL);
    PyObject *argument = function ? PyLong_FromUnsignedLongLong(serial) : NULL;
    int outcome = argument ? loop_call_soon(loop, function, argument, Py_None) : -1;
    Py_XDECREF(argument);
    return outcome;
}

/* With no loop running there is nobody to share with, and no turn stays open. */
static int check_loop(double now)
{
    static uint64_t serials;
    PyObject *loop = running_loop();
    if (!loop)
        return -1;
    int outcome = 0;
    if (loop == Py_None) {
        turn = (Turn){.deadline = now + TURN_SECONDS};
    } else if (turn.serial == 0) {
        turn.serial = ++serials;
        give_share(now);
        outcome = schedule_end(loop, turn.serial);
    }
    Py_DECREF(loop);
    return outcome;
}

int turn_time_left(double now, double *seconds)
{
    const Turn *current = &turn;
    if ((current->serial == 0 || now >= current->deadline) && check_loop(now) < 0)
        return -1;
    *seconds = current->deadline - now;
    return 0;
}

uint64_t turn_yield(void)
{
    turn.yielded = true;
    return turn.serial;
}

void turn_resume(uint64_t ticket)
{
    /* The loop has gone round without ending the turn, so the turn was an earlier loop's. */
    if (ticket != 0 && ticket == turn.serial)
        close_turn();
    if (turn.serial != 0)
        give_share(clock_now());
}

/* NOLINTNEXTLINE(misc-no-recursion): gathers nest only so deep. */
void turn_note_spin(Op *op)
{
    if (op->state.node) {
        op->state.node->spinner = &turn;
        return;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(op->state.members); i++)
        turn_note_spin((Op *)PyTuple_GET_ITEM(op->state.members, i));
}
