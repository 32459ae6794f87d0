#include "bulk/gpu/gpu_node.h"

#include "bulk/gpu/pipeline.h"
#include "core/memory.h"
#include "gpu/gpu.h"

typedef struct h2d_copy {
    tow_poll_entry poll_entry;
    tow_list link;
    tow_conn_manager *cm;
    const tow_span *into;
    void (*ended)(void *user, tow_status status);
    void *user;
    size_t size;
    char bytes[];
} h2d_copy;

void tow_gpu_node_init(tow_gpu_node *gpu, tow_conn_manager *cm)
{
    *gpu = (tow_gpu_node){0};
    tow_backoff_poller_init(&gpu->backoff_poller, cm->engine);
    tow_list_init(&gpu->h2d_copies);
    cm->protocols[TOW_GPU_PROTOCOL] = tow_gpu_pipeline_protocol();
    cm->protocol_states[TOW_GPU_PROTOCOL] = gpu;
}

static tow_status copy_if_ready(h2d_copy *copy)
{
    tow_status status = tow_gpu_span_ready(copy->into);
    if (status == TOW_OK)
        status = tow_gpu_copy(copy->into, 0, copy->bytes, copy->size, true);
    if (status == TOW_OK)
        tow_gpu_node_of(copy->cm)->staged_bytes += copy->size;
    if (status == TOW_PENDING)
        tow_gpu_poll_later(copy->cm, &copy->poll_entry);
    return status;
}

static void end(h2d_copy *copy, tow_status status)
{
    tow_list_remove(&copy->poll_entry.link);
    tow_list_remove(&copy->link);
    copy->ended(copy->user, status);
    free(copy);
}

static bool look(tow_poll_entry *poll_entry)
{
    h2d_copy *copy = TOW_CONTAINER_OF(poll_entry, h2d_copy, poll_entry);
    tow_status status = copy_if_ready(copy);
    if (status != TOW_PENDING)
        end(copy, status);
    return status != TOW_PENDING;
}

tow_status tow_h2d_copy(tow_conn_manager *cm, const tow_span *into, const tow_span *from,
                        size_t size, void (*ended)(void *user, tow_status status), void *user)
{
    h2d_copy *copy = malloc(sizeof *copy + size);
    if (!copy)
        return tow_fail(TOW_NO_MEMORY, "there is no memory to pass it to the GPU. Free some");
    *copy = (h2d_copy){.cm = cm, .into = into, .ended = ended, .user = user, .size = size};
    tow_poll_entry_init(&copy->poll_entry, look);
    tow_span_read(from, 0, copy->bytes, size);
    tow_status status = copy_if_ready(copy);
    if (status == TOW_PENDING)
        tow_list_append(&tow_gpu_node_of(cm)->h2d_copies, &copy->link);
    else
        free(copy);
    return status;
}

void tow_h2d_copies_close(tow_conn_manager *cm)
{
    TOW_LIST_EACH (entry, &tow_gpu_node_of(cm)->h2d_copies)
        end(TOW_CONTAINER_OF(entry, h2d_copy, link), TOW_CLOSED);
}

tow_status tow_d2h_copy(const tow_span *from, size_t size, char **bytes)
{
    *bytes = tow_buffer_allocate(size);
    return *bytes ? tow_gpu_copy(from, 0, *bytes, size, false) : tow_fail_memory();
}

tow_status tow_gpu_atomic(const tow_span *span, size_t offset, tow_access_opcode opcode,
                          const uint64_t operands[2], uint64_t *old_value)
{
    _Atomic uint64_t word = 0;
    tow_status status = tow_gpu_span_ready(span);
    if (status == TOW_OK)
        status = tow_gpu_copy(span, offset, (char *)&word, sizeof word, false);
    if (status != TOW_OK)
        return status;
    *old_value = tow_atomic_apply(&word, opcode, operands);
    return word == *old_value ? TOW_OK
                              : tow_gpu_copy(span, offset, (char *)&word, sizeof word, true);
}
