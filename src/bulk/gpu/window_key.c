#include "bulk/gpu/window_key.h"
#include "bulk/gpu/paths.h"

_Static_assert(sizeof(tow_gpu_key_head) + TOW_IPC_EXPORT_MAX * sizeof(tow_gpu_export) +
                       TOW_GPU_KEY_PIECES_MAX * sizeof(struct iovec) <=
                   TOW_WINDOW_KEY_MAX,
               "a key fits");

typedef struct unready_grant {
    tow_poll_entry poll_entry;
    tow_list link;
    tow_peer *peer;
    const tow_mr *mr;
    uint32_t number;
} unready_grant;

static void drop(unready_grant *grant)
{
    tow_list_remove(&grant->poll_entry.link);
    tow_list_remove(&grant->link);
    free(grant);
}

/* After a failure the mark stays, and the owner meets that failure again when it serves a read. */
static bool look(tow_poll_entry *poll_entry)
{
    unready_grant *grant = TOW_CONTAINER_OF(poll_entry, unready_grant, poll_entry);
    tow_link *link = grant->peer->link;
    tow_status status = tow_gpu_span_ready(&grant->mr->span);
    if (status == TOW_PENDING) {
        tow_gpu_poll_later(grant->peer->cm, poll_entry);
        return false;
    }
    if (status == TOW_OK)
        link->epochs->set(link, grant->number, grant->mr->id);
    drop(grant);
    return true;
}

/* Without memory for that, the mark stays too. */
static void unmark_when_ready(tow_gpu_pipeline *pipeline, const tow_mr *mr, uint32_t number)
{
    unready_grant *grant = malloc(sizeof *grant);
    if (!grant)
        return;
    *grant = (unready_grant){.peer = pipeline->peer, .mr = mr, .number = number};
    tow_poll_entry_init(&grant->poll_entry, look);
    tow_list_append(&pipeline->windows.unready_grants, &grant->link);
    look(&grant->poll_entry);
}

/* Writes the span's pieces, cut so that each lies in one export. Returns their number, or 0 if
 * there are too many. */
static uint32_t write_pieces(const tow_span *span, const tow_gpu_export *exports, size_t count,
                             char *to)
{
    uint32_t pieces = 0;
    for (size_t i = 0, at = 0; i < span->count; i++) {
        for (struct iovec rest = {span->pieces[i].data, span->pieces[i].size}; rest.iov_len;) {
            if (pieces++ == TOW_GPU_KEY_PIECES_MAX)
                return 0;
            struct iovec place = tow_ipc_cut(exports, count, &rest, &at);
            to = mempcpy(to, &place, sizeof place);
        }
    }
    return pieces;
}

size_t tow_gpu_key_grant(tow_link *link, tow_mr *mr, uint32_t *number, char *key)
{
    const tow_span *span = &mr->span;
    tow_gpu_export exports[TOW_IPC_EXPORT_MAX];
    tow_gpu_pipeline *pipeline = tow_gpu_pipeline_of(link->user);
    if (!pipeline || tow_gpu_path_best(pipeline, span) != TOW_IPC ||
        span->count > TOW_GPU_KEY_PIECES_MAX)
        return 0;
    size_t count = tow_ipc_export_span(pipeline, span, exports, TOW_IPC_EXPORT_MAX);
    char *end = mempcpy(key + sizeof(tow_gpu_key_head), exports, count * sizeof *exports);
    uint32_t pieces = count ? write_pieces(span, exports, count, end) : 0;
    if (!pieces || !link->epochs->take(link, mr->id | TOW_EPOCH_UNREADY, number))
        return 0;
    unmark_when_ready(pipeline, mr, *number);
    tow_gpu_key_head head = {*number, (uint32_t)count, pieces};
    memcpy(key, &head, sizeof head);
    return (size_t)(end - key) + pieces * sizeof(struct iovec);
}

bool tow_gpu_key_revoke(tow_link *link, uint32_t number)
{
    tow_gpu_pipeline *pipeline = ((tow_peer *)link->user)->protocol_states[TOW_GPU_PROTOCOL];
    TOW_LIST_EACH (entry, &pipeline->windows.unready_grants)
        if (TOW_CONTAINER_OF(entry, unready_grant, link)->number == number)
            drop(TOW_CONTAINER_OF(entry, unready_grant, link));
    link->epochs->set(link, number, 0);
    return true;
}

void tow_gpu_windows_end(tow_gpu_windows *windows)
{
    TOW_LIST_EACH (entry, &windows->unready_grants)
        drop(TOW_CONTAINER_OF(entry, unready_grant, link));
}
