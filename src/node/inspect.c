#include "node/inspect.h"

#include "collective/group.h"
#include "core/memfd.h"
#include "node/json.h"
#include "node/node.h"
#include "peer/listen_socket.h"
#include "peer/listener.h"
#include "region/expose.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#define RETRY_DELAY (250 * TOW_MS)

/* ROWS_MAX bounds each list, and so the time for which an answer holds the lock. */
enum { FORMAT = 1, BACKLOG = 16, ROWS_MAX = 1000 };

typedef struct writer {
    int fd;
    size_t rows; /* Of the list that is being written. */
} writer;

static void begin_list(writer *out, const char *name)
{
    dprintf(out->fd, ",\"%s\":[", name);
    out->rows = 0;
}

/* Returns what is to precede the next row, or NULL if the list is full. */
static const char *next_row(writer *out)
{
    return ++out->rows > ROWS_MAX ? NULL : out->rows > 1 ? "," : "";
}

static void end_list(const writer *out, const char *name)
{
    dprintf(out->fd, "],\"%s_omitted\":%zu", name, out->rows - TOW_MIN(out->rows, ROWS_MAX));
}

static const char *truth(bool value)
{
    return value ? "true" : "false";
}

static void write_counters(int fd, const tow_counter *counters, size_t count)
{
    char text[TOW_NODE_COUNTERS_MAX * 64] = "";
    for (size_t i = 0, at = 0; i < count; i++, at += strlen(text + at))
        tow_format(text + at, sizeof text - at, "%s\"%s\":%" PRIu64, i ? "," : "", counters[i].name,
                   counters[i].value);
    dprintf(fd, "\"counters\":{%s}", text);
}

static void write_listeners(writer *out, tow_node *node)
{
    TOW_LIST_EACH (entry, &node->cm.listening.listen_sockets) {
        const tow_listener *listener = TOW_CONTAINER_OF(entry, tow_listen_socket, link)->listener;
        const char *comma = listener ? next_row(out) : NULL;
        if (comma)
            dprintf(out->fd, "%s%s", comma, tow_json_quote(listener->address).json);
    }
}

static void write_peers(writer *out, tow_node *node)
{
    TOW_LIST_EACH (entry, &node->cm.peers) {
        const tow_peer *peer = TOW_CONTAINER_OF(entry, tow_peer, member);
        const char *comma = next_row(out);
        if (!comma)
            continue;
        tow_peer_state state = peer->state;
        dprintf(out->fd,
                "%s{\"id\":%" PRIu64 ",\"name\":%s,\"state\":\"%s\",\"link\":%s,\"device\":%s,"
                "\"encrypted\":%s,",
                comma, peer->began_at, tow_json_quote(peer->peer_info.name).json,
                state < TOW_PEER_OPEN   ? "opening"
                : state > TOW_PEER_OPEN ? "closing"
                                        : "open",
                tow_json_quote(peer->transports[0].name).json,
                tow_json_quote(peer->transports[0].device).json, truth(peer->encrypted));
        tow_counter counters[TOW_MSG_COUNTERS];
        tow_mailbox_count_peer(peer, counters);
        write_counters(out->fd, counters, TOW_COUNT(counters));
        dprintf(out->fd, "}");
    }
}

static void write_regions(writer *out, tow_node *node)
{
    TOW_LIST_EACH (entry, &node->regions.open) {
        const tow_region *region = TOW_CONTAINER_OF(entry, tow_region, link);
        const char *comma = next_row(out);
        if (comma)
            dprintf(out->fd, "%s{\"name\":%s,\"size\":%" PRIu64 ",\"writable\":%s}", comma,
                    tow_json_quote(region->name).json, region->size, truth(region->mr.writable));
    }
}

static void write_group(const tow_group_summary *group, void *context)
{
    writer *out = context;
    const char *comma = next_row(out);
    char awaited[64] = "";
    if (group->awaited_joiner > 0)
        tow_format(awaited, sizeof awaited, "rank %d to arrive", group->awaited_joiner);
    else if (group->awaited_joiner == 0)
        tow_format(awaited, sizeof awaited, "rank 0, which waits for all to arrive");
    if (comma)
        dprintf(out->fd,
                "%s{\"name\":%s,\"rank\":%d,\"size\":%d,\"collectives\":%" PRIu64
                ",\"ranks_gone\":%d,\"broken\":%s,\"waits_for\":%s}",
                comma, tow_json_quote(group->name).json, group->rank, group->size,
                group->collectives, group->ranks_gone, truth(group->broken),
                tow_json_quote(awaited).json);
}

static void write_groups(writer *out, tow_node *node)
{
    tow_groups_visit(&node->cm, write_group, out);
}

static void write_pending(writer *out, tow_node *node)
{
    TOW_LIST_EACH (entry, &node->engine.ops) {
        const tow_op *op = TOW_CONTAINER_OF(entry, tow_op, link);
        const char *comma = next_row(out);
        if (!comma)
            continue;
        char awaited[TOW_TEXT_MAX] = "";
        if (op->stopping)
            tow_format(awaited, sizeof awaited, "its cancel or timeout to take effect");
        else if (op->kind->awaits)
            op->kind->awaits(op, awaited, sizeof awaited);
        else if (op->peer_info)
            tow_format(awaited, sizeof awaited, "%s", op->peer_info->name);
        /* Whole numbers, since a locale can change the decimal point. */
        dprintf(out->fd,
                "%s{\"kind\":%s,\"tag\":%s,\"size\":%" PRIu64 ",\"age_ms\":%" PRIu64
                ",\"waits_for\":%s}",
                comma, tow_json_quote(op->kind->name).json, tow_json_tag(op).json, op->size,
                (uint64_t)(tow_op_age(op) * 1000), tow_json_quote(awaited).json);
    }
}

static void write_node(int fd, tow_node *node)
{
    static const struct {
        const char *name;
        void (*write)(writer *, tow_node *);
    } lists[] = {{"listeners", write_listeners},
                 {"peers", write_peers},
                 {"regions", write_regions},
                 {"groups", write_groups},
                 {"pending", write_pending}};
    writer out = {fd, 0};
    tow_counter counters[TOW_NODE_COUNTERS_MAX];
    dprintf(fd, "{\"format\":%d,\"name\":\"node %08x\",\"time_ns\":%" PRIu64 ",", FORMAT,
            tow_short_id(node->cm.instance), tow_now());
    write_counters(fd, counters, tow_node_count(node, counters));
    for (size_t i = 0; i < TOW_COUNT(lists); i++) {
        begin_list(&out, lists[i].name);
        lists[i].write(&out, node);
        end_list(&out, lists[i].name);
    }
    dprintf(fd, "}");
}

static void answer(int caller, tow_node *node)
{
    int fd = memfd_create("towline-inspect", MFD_CLOEXEC);
    if (fd < 0)
        return;
    write_node(fd, node);
    struct iovec byte = {&(char){0}, 1};
    tow_send_with_fd(caller, (struct msghdr){.msg_iov = &byte, .msg_iovlen = 1}, fd, MSG_DONTWAIT);
    close(fd);
}

static void retry(tow_timer *timer)
{
    tow_source *source = &TOW_CONTAINER_OF(timer, tow_inspector, retry_timer)->source;
    source->ready(source);
}

/* The socket is edge-triggered, so a caller for which no descriptor is left makes no thread spin.
 * The loop takes all that the backlog can hold, and a later caller is a new edge. A caller that
 * finds the backlog full is none, so a timer tries again after a failure. */
static void on_callers(tow_source *source)
{
    tow_inspector *inspector = TOW_CONTAINER_OF(source, tow_inspector, source);
    tow_node *node = inspector->node;
    for (int i = 0; i <= BACKLOG; i++) {
        int caller = tow_socket_adopt(accept4(source->fd, NULL, NULL, SOCK_CLOEXEC));
        if (caller < 0 && errno != EAGAIN)
            tow_timer_start(&node->engine, &inspector->retry_timer, RETRY_DELAY, retry);
        if (caller < 0)
            return;
        if (tow_socket_is_same_user(caller))
            answer(caller, node);
        tow_socket_close(&caller);
    }
}

void tow_inspector_open(tow_inspector *inspector, tow_node *node)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int length = snprintf(name.sun_path + 1, sizeof name.sun_path - 1,
                          "towline-inspect-%d-%016" PRIx64, getpid(), node->cm.instance);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    tow_source *source = &inspector->source;
    *source = (tow_source){tow_socket_open(AF_UNIX), on_callers};
    bool listens = source->fd >= 0 && bind(source->fd, (struct sockaddr *)&name, size) == 0 &&
                   listen(source->fd, BACKLOG) == 0;
    tow_status status = listens ? tow_source_watch(&node->engine, source, EPOLLIN | EPOLLET)
                                : tow_fail_errno("listen on a Unix socket");
    if (status == TOW_OK) {
        inspector->node = node;
        return;
    }
    tow_log(&node->engine, TOW_LOG_WARNING, "`towline inspect` will not see this node: %s",
            tow_last_error());
    tow_socket_close(&source->fd);
}

void tow_inspector_close(tow_inspector *inspector)
{
    if (!inspector->node)
        return;
    tow_timer_stop(&inspector->node->engine, &inspector->retry_timer);
    tow_source_stop(&inspector->node->engine, &inspector->source);
    tow_socket_close(&inspector->source.fd);
    inspector->node = NULL;
}
