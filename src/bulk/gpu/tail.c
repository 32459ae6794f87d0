#include "bulk/gpu/tail.h"

#include "bulk/gpu/paths.h"
#include "bulk/gpu/state.h"
#include "core/process.h"
#include "core/text.h"

/* The driver may take seconds to start or to allocate, so a thread of its own does that. The thread
 * and the owner each hold a reference. The rest is the thread's until `status` is set. */
struct tow_gpu_tail {
    _Atomic int references;
    _Atomic tow_status status;
    tow_buffer head, wanted, buffer;
    tow_span whole;
    char why_not[TOW_TEXT_MAX];
};

void tow_gpu_tail_free(tow_gpu_tail *tail)
{
    if (--tail->references)
        return;
    tow_cuda_free(tail->buffer);
    tow_span_free(&tail->whole);
    free(tail);
}

static void end_allocating(tow_gpu_tail *tail, tow_status status)
{
    if (status != TOW_OK)
        tow_format(tail->why_not, sizeof tail->why_not, "%s", tow_last_error());
    tail->status = status;
    tow_gpu_tail_free(tail);
}

/* The program will copy the tail into memory of its own, so there must be room for that too. */
static void *allocate(void *argument)
{
    tow_gpu_tail *tail = argument;
    tow_buffer wanted = tail->wanted;
    int device = tow_gpu_choose(wanted.device);
    tow_status status = tow_gpu_open(device);
    if (tail->references == 1) { /* Its owner has not waited for the driver. */
        tow_gpu_tail_free(tail);
        return NULL;
    }
    if (status == TOW_OK)
        status = tow_cuda_allocate(device, wanted.size, wanted.size, &tail->buffer);
    if (status == TOW_OK)
        status = tow_span_from_parts(&tail->whole, (tow_buffer[]){tail->head, tail->buffer}, 2);
    end_allocating(tail, status);
    return NULL;
}

/* Without a thread the tail is staged, since the node's lock is held here. */
static void start_allocating(tow_gpu_tail *tail)
{
    pthread_t thread;
    tow_status status = tow_thread_start(allocate, tail, &thread);
    if (status == TOW_OK)
        pthread_detach(thread);
    else
        end_allocating(tail, status);
}

bool tow_gpu_tail_begin(tow_gpu_pipeline *pipeline, tow_transfer *transfer, const tow_frame *begin)
{
    uint64_t head = begin->begin.head;
    if (!transfer->gpu_tail || *transfer->gpu_tail || transfer->path != TOW_STAGED ||
        !begin->begin.gpu || begin->begin.gpu > TOW_GPUS_MAX || head >= transfer->size ||
        !pipeline->peer->trusted || tow_gpu_path_to_peer(pipeline) == TOW_STAGED)
        return false;
    tow_gpu_tail *tail = malloc(sizeof *tail);
    if (!tail)
        return false;
    *tail = (tow_gpu_tail){
        .references = 2,
        .status = TOW_PENDING,
        .head = tow_host_buffer(transfer->span.data, head),
        .wanted = {.size = transfer->size - head, .device = (int)begin->begin.gpu - 1}};
    *transfer->gpu_tail = tail;
    tow_list_move(&pipeline->allocating, &transfer->link);
    start_allocating(tail);
    return true;
}

static void use_tail(tow_gpu_pipeline *pipeline, tow_transfer *transfer)
{
    transfer->span = (*transfer->gpu_tail)->whole;
    tow_list_move(&pipeline->expected, &transfer->link);
    tow_gpu_pipeline_say(
        pipeline,
        (tow_frame){.refuse = {TOW_FRAME_REFUSE, .transfer = transfer->id,
                               .better_path = tow_gpu_path_to_peer(pipeline), .has_tail = 1}});
}

static void do_without(tow_gpu_pipeline *pipeline, tow_transfer *transfer)
{
    tow_log(pipeline->peer->engine, TOW_LOG_INFO,
            "the GPU bytes of a message from %s go through host memory: %s",
            pipeline->peer->peer_info.name, (*transfer->gpu_tail)->why_not);
    tow_gpu_tail_drop(transfer->gpu_tail);
    transfer->started = true;
    tow_list_move(&pipeline->unready, &transfer->link);
}

void tow_gpu_tails_pump(tow_gpu_pipeline *pipeline)
{
    TOW_LIST_EACH (entry, &pipeline->allocating) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        tow_status status = (*transfer->gpu_tail)->status;
        if (status == TOW_PENDING)
            tow_gpu_poll_later(pipeline->peer->cm, &pipeline->poll_entry);
        else if (status == TOW_OK)
            use_tail(pipeline, transfer);
        else
            do_without(pipeline, transfer);
    }
}

const tow_span *tow_gpu_tail_span(const tow_gpu_tail *tail)
{
    return &tail->whole;
}

tow_buffer tow_op_take_gpu_tail(tow_op *op)
{
    tow_buffer buffer = {0};
    if (tow_op_status(op) != TOW_OK || !op->gpu_tail || tow_engine_enter(op->engine) != TOW_OK)
        return buffer;
    if (!op->was_put_back) {
        buffer = op->gpu_tail->buffer;
        op->gpu_tail->buffer.size = 0;
        op->was_put_back = true; /* It no longer has its whole message. */
    }
    tow_engine_unlock(op->engine);
    return buffer;
}
