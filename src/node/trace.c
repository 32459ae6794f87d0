#include "node/trace.h"

#include "core/folder.h"
#include "node/json.h"
#include "peer/address.h"
#include "peer/peer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/utsname.h>
#include <unistd.h>

/* A process that is killed loses at most this much of its trace. */
#define FLUSH_DELAY (100 * TOW_MS)

/* EVENTS_MAX has room for the two events of an op, whose texts tow_json_quote() bounds. */
enum { BUFFER_SIZE = 64 << 10, EVENTS_MAX = 8 * TOW_TEXT_MAX, FILE_MAX = 1 << 30 };

typedef struct trace {
    tow_tracer tracer;
    tow_engine *engine;
    tow_timer timer;
    int fd; /* -1 once the trace has stopped. */
    int pid;
    bool unbuffered;
    uint32_t node;
    uint64_t ops, epoch; /* The second turns monotonic time into that of the wall clock. */
    size_t used;
    char buffer[BUFFER_SIZE];
} trace;

/* Returns NULL, or why the trace must stop. */
static const char *write_buffer(trace *self)
{
    size_t size = self->used;
    self->used = 0;
    if (!size || self->fd < 0)
        return NULL;
    if (write(self->fd, self->buffer, size) != (ssize_t)size)
        return "its file cannot be written. Check that the disk has room";
    return lseek(self->fd, 0, SEEK_CUR) < FILE_MAX ? NULL
                                                   : "its file has 1 GiB. Trace a shorter run";
}

static void flush(trace *self)
{
    const char *why = write_buffer(self);
    if (!why)
        return;
    tow_log(self->engine, TOW_LOG_ERROR, "the trace ends here, since %s", why);
    close(self->fd);
    self->fd = -1;
}

static void on_timer(tow_timer *timer)
{
    flush(TOW_CONTAINER_OF(timer, trace, timer));
}

/* Ops overlap, so each is an asynchronous slice: a "b" event and an "e" event with the same id. */
static void add_event(trace *self, const tow_op *op, char phase, uint64_t time, const char *rest)
{
    time += self->epoch;
    self->used +=
        (size_t)snprintf(self->buffer + self->used, sizeof self->buffer - self->used,
                         "{\"ph\":\"%c\",\"cat\":\"towline\",\"name\":%s,\"pid\":%d,\"tid\":%d,"
                         "\"id\":\"%08x-%" PRIu64 "\",\"ts\":%" PRIu64 ".%03u%s},\n",
                         phase, tow_json_quote(op->kind->name).json, self->pid, self->pid,
                         self->node, self->ops, time / TOW_US, (unsigned)(time % TOW_US), rest);
}

static void record(tow_tracer *tracer, const tow_op *op, tow_status status)
{
    trace *self = (trace *)tracer;
    if (self->fd < 0)
        return;
    uint64_t now = tow_now();
    const tow_peer *result = status == TOW_OK ? op->message.peer : NULL;
    const tow_peer_info *peer = result ? &result->peer_info : op->peer_info;
    uint64_t size = op->size, received = status == TOW_OK && op->has_message ? op->message.size : 0;
    char arguments[4 * TOW_TEXT_MAX];
    (void)snprintf(
        arguments, sizeof arguments,
        ",\"args\":{\"node\":\"%08x\",\"peer\":%s,\"link\":%s,\"tag\":%s,\"size\":%" PRIu64
        ",\"received\":%" PRIu64 ",\"status\":\"%s\"}",
        self->node, tow_json_quote(peer ? peer->name : NULL).json,
        tow_json_quote(peer ? peer->link : NULL).json, tow_json_tag(op).json, size, received,
        tow_status_name(status));
    self->ops++;
    add_event(self, op, 'b', op->began_at, arguments);
    add_event(self, op, 'e', now, "");
    if (self->used > BUFFER_SIZE - EVENTS_MAX || self->unbuffered)
        flush(self);
    else if (!self->timer.due)
        tow_timer_start(self->engine, &self->timer, FLUSH_DELAY, on_timer);
}

/* The first node of a process begins the file. The lock keeps another from passing it. */
static bool begin_file(int fd, const char *host)
{
    const char *rank = getenv("RANK");
    char name[256];
    tow_format(name, sizeof name, "%s%.20s%s%s %d on %s", rank ? "rank " : "", rank ? rank : "",
               rank ? ": " : "", program_invocation_short_name, getpid(), host);
    flock(fd, LOCK_EX);
    bool begun =
        lseek(fd, 0, SEEK_END) > 0 ||
        dprintf(fd,
                "[\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"args\":{\"name\":%s}},\n",
                getpid(), tow_json_quote(name).json) > 0;
    int error = errno;
    flock(fd, LOCK_UN);
    errno = error;
    return begun;
}

static tow_status open_file(const char *folder, int *fd)
{
    struct utsname system;
    char path[PATH_MAX + sizeof system.nodename + 32];
    uname(&system);
    for (char *slash; (slash = strchr(system.nodename, '/'));)
        *slash = '_';
    (void)snprintf(path, sizeof path, "%s/towline-%s-%d.json", folder, system.nodename, getpid());
    *fd = tow_make_private_folder(folder)
              ? open(path, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0600)
              : -1;
    if (*fd >= 0 && begin_file(*fd, system.nodename))
        return TOW_OK;
    tow_set_error("TOWLINE_TRACE is \"%.200s\", where no trace can be written (%m): name a folder "
                  "that this user can write to, or unset it",
                  folder);
    if (*fd >= 0)
        close(*fd);
    return TOW_INVALID;
}

tow_status tow_trace_start(tow_engine *engine, const char *folder, uint64_t instance)
{
    trace *self = calloc(1, sizeof *self);
    tow_status status = self ? open_file(folder, &self->fd) : tow_fail_memory();
    if (status != TOW_OK) {
        free(self);
        return status;
    }
    self->tracer.record = record;
    self->engine = engine;
    self->pid = getpid();
    self->node = tow_short_id(instance);
    self->epoch = tow_clock(CLOCK_REALTIME) - tow_now();
    engine->tracer = &self->tracer;
    engine->op_clock = CLOCK_MONOTONIC;
    return TOW_OK;
}

void tow_trace_stop_buffering(tow_engine *engine)
{
    trace *self = (trace *)engine->tracer;
    if (!self)
        return;
    self->unbuffered = true;
    flush(self);
}

void tow_trace_free(tow_engine *engine)
{
    trace *self = (trace *)engine->tracer;
    if (self && self->fd >= 0)
        close(self->fd);
    free(self);
}
