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

typedef struct region_export {
    tow_registration registration;
    size_t count;
    char *failure; /* Or NULL. */
    tow_gpu_export exports[];
} region_export;

static void release_export(tow_registration *registration)
{
    free(((region_export *)registration)->failure);
    free(registration);
}

void tow_gpu_region_export(tow_mr *mr)
{
    tow_gpu_export exports[TOW_IPC_EXPORT_MAX];
    size_t count;
    if (mr->span.mem_attrs->mixed || mr->span.count > TOW_GPU_KEY_PIECES_MAX)
        return;
    tow_status status = tow_ipc_export_span(&mr->span, exports, TOW_IPC_EXPORT_MAX, &count);
    region_export *made = malloc(sizeof *made + count * sizeof *exports);
    if (!made)
        return;
    *made = (region_export){.registration.release = release_export,
                            .count = count,
                            .failure = status == TOW_OK ? NULL : strdup(tow_last_error())};
    memcpy(made->exports, exports, count * sizeof *exports);
    tow_list_append(&mr->registrations, &made->registration.link);
}

static const region_export *export_of(const tow_mr *mr)
{
    TOW_LIST_EACH (entry, &mr->registrations)
        if (TOW_CONTAINER_OF(entry, tow_registration, link)->release == release_export)
            return TOW_CONTAINER_OF(entry, region_export, registration.link);
    return NULL;
}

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
    if (tow_peer_state_of(grant->peer) >= TOW_PEER_ENDING)
        return false;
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
    const region_export *exported = export_of(mr);
    tow_gpu_pipeline *pipeline = tow_gpu_pipeline_of(link->user);
    if (!pipeline || !exported || tow_gpu_path_best(pipeline, span) != TOW_IPC)
        return 0;
    if (exported->failure) {
        tow_set_error("%s", exported->failure);
        tow_ipc_note_failure(pipeline);
    }
    const tow_gpu_export *exports = exported->exports;
    size_t count = exported->count;
    tow_ipc_note_offer(pipeline, exports, count);
    char *end = mempcpy(key + sizeof(tow_gpu_key_head), exports, count * sizeof *exports);
    uint32_t pieces = count ? write_pieces(span, exports, count, end) : 0;
    if (!pieces || !link->epochs->take(link, mr->id | TOW_EPOCH_UNREADY, number))
        return 0;
    unmark_when_ready(pipeline, mr, *number);
    tow_gpu_key_head head = {*number, (uint32_t)count, pieces};
    memcpy(key, &head, sizeof head);
    return (size_t)(end - key) + pieces * sizeof(struct iovec);
}

/* The region itself waits until the GPU thread has let go of its span. */
bool tow_gpu_key_revoke(tow_link *link, uint32_t number)
{
    tow_gpu_pipeline *pipeline = ((tow_peer *)link->user)->protocol_states[TOW_GPU_PROTOCOL];
    TOW_LIST_EACH (entry, &pipeline->windows.unready_grants)
        if (TOW_CONTAINER_OF(entry, unready_grant, link)->number == number)
            drop(TOW_CONTAINER_OF(entry, unready_grant, link));
    link->epochs->set(link, number, 0);
    return true;
}

bool tow_gpu_windows_end(tow_gpu_windows *windows)
{
    TOW_LIST_EACH (entry, &windows->unready_grants) {
        unready_grant *grant = TOW_CONTAINER_OF(entry, unready_grant, link);
        if (tow_gpu_span_let_go(&grant->mr->span))
            drop(grant);
    }
    return tow_list_empty(&windows->unready_grants);
}
