/* Records for Python's logging module. The library's own wait here for the callback thread. */
#include "ext.h"

#include <pthread.h>

enum { MAX_RECORDS = 1024 };

typedef struct Record {
    tow_log_level level;
    char *text;
} Record;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Record records[MAX_RECORDS];
static size_t oldest, waiting, dropped;

/* Any thread, without the GIL. */
static void on_record(tow_log_level level, const char *text, void *context UNUSED)
{
    pthread_mutex_lock(&lock);
    char *copy = waiting < MAX_RECORDS ? strdup(text) : NULL;
    if (copy)
        records[(oldest + waiting++) % MAX_RECORDS] = (Record){level, copy};
    else
        dropped++;
    pthread_mutex_unlock(&lock);
    callbacks_wake();
}

/* After the last record comes a count of those that found no room, and then one without text. */
static Record next_record(void)
{
    Record record = {TOW_LOG_WARNING, NULL};
    pthread_mutex_lock(&lock);
    if (waiting > 0) {
        record = records[oldest];
        oldest = (oldest + 1) % MAX_RECORDS;
        waiting--;
    } else if (dropped > 0) {
        if (asprintf(&record.text, "%zu log records came too fast and were dropped", dropped) < 0)
            record.text = NULL;
        dropped = 0;
    }
    pthread_mutex_unlock(&lock);
    return record;
}

/* Takes over `text`. */
static void log_by(const char *helper, int level, PyObject *text, PyObject *exception)
{
    PyObject *result =
        text ? call_helper("towline._log", helper, "(iNO)", level, text, exception) : NULL;
    if (!result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear(); /* A destructor cannot raise, so the program's next line does. */
        PyErr_SetInterrupt();
    } else if (!result) {
        PyErr_WriteUnraisable(NULL);
    }
    Py_XDECREF(result);
}

void log_drain(void)
{
    while (!callbacks_stopped()) {
        Record record = next_record();
        if (!record.text)
            return;
        log_by("forward", (int)record.level, text_or_none(record.text), Py_None);
        free(record.text);
    }
}

int log_follow_level(void)
{
    if (callbacks_stopped())
        return 0;
    PyObject *level = call_helper("towline._log", "level", "()");
    if (!level)
        return -1;
    tow_log_set_handler((tow_log_level)PyLong_AsLong(level), on_record, NULL);
    Py_DECREF(level);
    return 0;
}

PyObject *log_echo(PyObject *module UNUSED, PyObject *args)
{
    int level;
    const char *text = NULL;
    if (!PyArg_ParseTuple(args, "i|z", &level, &text))
        return NULL;
    if (text)
        tow_log_echo((tow_log_level)level, text);
    return PyBool_FromLong(tow_log_echoes((tow_log_level)level));
}

void log_unseen_failure(tow_op *op, OpKind kind)
{
    tow_status status = tow_op_status(op);
    tow_op_ignore(op);
    if (status == TOW_CANCELLED || status == TOW_CLOSED || callbacks_stopped())
        return;
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    log_by("emit", TOW_LOG_ERROR,
           PyUnicode_FromFormat("%s() failed and nobody looked: %s: %s", kind->name,
                                tow_status_name(status), tow_op_error(op)),
           Py_None);
    PyErr_Restore(type, exception, traceback);
}

void log_callback_failure(PyObject *function)
{
    PyObject *exception = take_exception();
    if (!callbacks_stopped())
        log_by("emit", TOW_LOG_ERROR, PyUnicode_FromFormat("the callback %R failed", function),
               exception);
    Py_XDECREF(exception);
}

/* The parent logs what was waiting. */
void log_after_fork(void)
{
    pthread_mutex_init(&lock, NULL);
    waiting = dropped = 0;
}
