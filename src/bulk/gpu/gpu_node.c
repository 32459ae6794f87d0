#include "bulk/gpu/gpu_node.h"

#include "bulk/gpu/pipeline.h"
#include "core/memory.h"
#include "gpu/gpu.h"

#include <sched.h>

typedef struct h2d_copy {
    tow_poll_entry poll_entry;
    tow_list link;
    tow_conn_manager *cm;
    const tow_span *into;
    tow_h2d_ended *ended;
    void *user;
    tow_host_copy copy;
    bool closing;
    char bytes[];
} h2d_copy;

/* An op that has failed, and whose payload the GPU thread still has. It holds its peer's link. */
typedef struct failed_payload {
    tow_poll_entry poll_entry;
    tow_peer *peer;
    tow_op *op;
    tow_span span;
} failed_payload;

void tow_gpu_node_init(tow_gpu_node *gpu, tow_conn_manager *cm)
{
    *gpu = (tow_gpu_node){0};
    tow_backoff_poller_init(&gpu->backoff_poller, cm->engine);
    tow_list_init(&gpu->h2d_copies);
    cm->protocols[TOW_GPU_PROTOCOL] = tow_gpu_pipeline_protocol();
    cm->protocol_states[TOW_GPU_PROTOCOL] = gpu;
}

static bool poll_h2d_copy(tow_poll_entry *poll_entry)
{
    h2d_copy *one = TOW_CONTAINER_OF(poll_entry, h2d_copy, poll_entry);
    tow_conn_manager *cm = one->cm;
    tow_status status = !one->closing                    ? tow_gpu_span_copy(one->into, &one->copy)
                        : tow_gpu_span_let_go(one->into) ? TOW_CLOSED
                                                         : TOW_PENDING;
    if (status == TOW_PENDING) {
        tow_gpu_poll_later(cm, poll_entry);
        return false;
    }
    if (status == TOW_OK)
        tow_gpu_node_of(cm)->staged_bytes += one->copy.size;
    tow_list_remove(&one->link);
    tow_span bytes = tow_span_of(one->bytes, one->copy.size);
    one->ended(one->user, status, &bytes);
    free(one);
    cm->close_holds--;
    tow_cm_progress(cm);
    return true;
}

tow_status tow_h2d_copy(tow_conn_manager *cm, const tow_span *into, const tow_span *from,
                        size_t size, tow_h2d_ended *ended, void *user)
{
    h2d_copy *one = malloc(sizeof *one + size);
    if (!one)
        return tow_fail(TOW_NO_MEMORY, "there is no memory to pass it to the GPU. Free some");
    *one = (h2d_copy){.cm = cm, .into = into, .ended = ended, .user = user};
    one->copy = (tow_host_copy){.size = size, .flat = one->bytes, .into_span = true};
    tow_span_read(from, 0, one->bytes, size);
    tow_status status = tow_gpu_span_copy(into, &one->copy);
    if (status != TOW_PENDING) {
        free(one);
        return status;
    }
    tow_poll_entry_init(&one->poll_entry, poll_h2d_copy);
    tow_gpu_poll_later(cm, &one->poll_entry);
    tow_list_append(&tow_gpu_node_of(cm)->h2d_copies, &one->link);
    cm->close_holds++;
    return TOW_OK;
}

void tow_h2d_copies_close(tow_conn_manager *cm)
{
    TOW_LIST_EACH (entry, &tow_gpu_node_of(cm)->h2d_copies) {
        h2d_copy *one = TOW_CONTAINER_OF(entry, h2d_copy, link);
        one->closing = !tow_gpu_span_known_ready(one->into);
    }
}

tow_status tow_d2h_copy(tow_engine *engine, const tow_span *from, size_t size, char **bytes)
{
    tow_engine_unlock(engine);
    *bytes = tow_buffer_allocate(size);
    tow_status status = *bytes ? tow_gpu_copy(from, 0, *bytes, size, false) : tow_fail_memory();
    tow_engine_lock(engine);
    return status;
}

static bool poll_failed_payload(tow_poll_entry *poll_entry)
{
    failed_payload *one = TOW_CONTAINER_OF(poll_entry, failed_payload, poll_entry);
    if (!tow_gpu_span_let_go(&one->span)) {
        tow_gpu_poll_later(one->peer->cm, poll_entry);
        return false;
    }
    tow_link_unhold(one->peer->link);
    tow_span_free(&one->span);
    tow_op_finish(one->op, one->op->stopping);
    free(one);
    return true;
}

/* Without memory, only waiting here keeps the buffer safe. */
void tow_gpu_payload_give_up(tow_peer *peer, tow_op *op, tow_span *payload)
{
    failed_payload *one = NULL;
    while (!one) {
        if (tow_gpu_span_let_go(payload))
            return;
        one = malloc(sizeof *one);
        if (!one)
            sched_yield();
    }
    *one = (failed_payload){.peer = peer, .op = op, .span = *payload};
    *payload = tow_span_of(NULL, 0);
    op->ends_later = true;
    tow_link_hold(peer->link);
    tow_poll_entry_init(&one->poll_entry, poll_failed_payload);
    tow_gpu_poll_later(peer->cm, &one->poll_entry);
}

static tow_status run_atomic(const tow_span *span, void *argument, void *result)
{
    tow_gpu_atomic *atomic = argument;
    _Atomic uint64_t word = 0;
    (void)result;
    tow_status status = tow_gpu_copy(span, 0, (char *)&word, sizeof word, false);
    if (status != TOW_OK)
        return status;
    atomic->old_value = tow_atomic_apply(&word, atomic->opcode, atomic->operands);
    if (word != atomic->old_value)
        status = tow_gpu_copy(span, 0, (char *)&word, sizeof word, true);
    atomic->applied = status == TOW_OK;
    return status;
}

tow_status tow_gpu_atomic_step(tow_gpu_atomic *atomic, const tow_span *word, bool halt)
{
    static const tow_span_work work = {.run = run_atomic};
    if (!halt)
        return tow_gpu_span_run(word, &work, atomic, 0);
    return !tow_gpu_span_let_go(word) ? TOW_PENDING : atomic->applied ? TOW_OK : TOW_CANCELLED;
}
