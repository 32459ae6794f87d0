/* Spans that have GPU memory: opening their device, and having the GPU thread work on them. */
#include "gpu/span.h"

#include "gpu/driver.h"

struct tow_span_request {
    tow_gpu_request base;
    const tow_span_work *work;
    tow_span span;
    size_t awaited;
    void *argument;
    _Alignas(uint64_t) char result[];
};

/* Moves `*awaited` past the pieces whose events have happened. */
static tow_status query_events(const tow_span *span, size_t *awaited)
{
    for (void *happened = NULL; *awaited < span->count; ++*awaited) {
        void *event = span->mem_attrs->each[*awaited].ready;
        if (!event || event == happened)
            continue;
        tow_gpu_visit visit = tow_gpu_enter(span->mem_attrs->device);
        int result = tow_cuda.cuEventQuery(event);
        tow_gpu_leave(visit);
        if (result)
            return result == TOW_CUDA_NOT_READY
                       ? TOW_PENDING
                       : tow_cuda_check(result, "wait for a GPU buffer's stream");
        happened = event;
    }
    return TOW_OK;
}

tow_status tow_gpu_span_query(const tow_span *span)
{
    return query_events(span, &span->mem_attrs->awaited);
}

/* Events that have happened by now cost no request later. A failure is met again then. */
tow_status tow_span_open(tow_span *span, const tow_buffer *parts, size_t count)
{
    tow_status status = tow_span_from_parts(span, parts, count);
    if (status != TOW_OK || !tow_span_on_gpu(span))
        return status;
    status = tow_gpu_open(span->mem_attrs->device);
    if (status == TOW_OK)
        tow_gpu_span_query(span);
    else
        tow_span_free(span);
    return status;
}

static tow_status run(tow_gpu_request *base)
{
    tow_span_request *request = (tow_span_request *)base;
    const tow_span_work *work = request->work;
    tow_status status = work->early ? TOW_OK : query_events(&request->span, &request->awaited);
    if (status != TOW_OK || !work->run)
        return status;
    return work->run(&request->span, request->argument, request->result);
}

static tow_span_request *add_request(const tow_span *span, const tow_span_work *work,
                                     void *argument, size_t result_size)
{
    tow_span_request *made = malloc(sizeof *made + result_size);
    if (made)
        *made = (tow_span_request){
            .work = work, .span = *span, .awaited = span->mem_attrs->awaited, .argument = argument};
    span->mem_attrs->request = made;
    return made;
}

bool tow_gpu_span_let_go(const tow_span *span)
{
    tow_span_request *request = span->mem_attrs->request;
    if (request && !tow_gpu_cancel(&request->base))
        return false;
    free(request);
    span->mem_attrs->request = NULL;
    return true;
}

/* Another user of the span may have cancelled the request, or have left one of another kind. */
tow_status tow_gpu_span_run(const tow_span *span, const tow_span_work *work, void *argument,
                            size_t result_size)
{
    tow_mem_attrs *mem_attrs = span->mem_attrs;
    tow_span_request *request = mem_attrs->request;
    if (request && request->work == work && !request->base.stopping) {
        tow_status status = tow_gpu_poll(&request->base);
        if (status == TOW_OK && !work->early)
            mem_attrs->awaited = span->count;
        return status;
    }
    if (!tow_gpu_span_let_go(span))
        return TOW_PENDING;
    request = add_request(span, work, argument, result_size);
    if (!request)
        return tow_fail_memory();
    tow_gpu_submit(&request->base, run);
    return TOW_PENDING;
}

void *tow_gpu_span_result(const tow_span *span)
{
    return span->mem_attrs->request->result;
}

bool tow_gpu_span_known_ready(const tow_span *span)
{
    tow_mem_attrs *mem_attrs = span->mem_attrs;
    while (mem_attrs->awaited < span->count && !mem_attrs->each[mem_attrs->awaited].ready)
        mem_attrs->awaited++;
    return mem_attrs->awaited == span->count;
}

tow_status tow_gpu_span_ready(const tow_span *span)
{
    static const tow_span_work nothing;
    return tow_gpu_span_known_ready(span) ? TOW_OK : tow_gpu_span_run(span, &nothing, NULL, 0);
}

static tow_status run_copy(const tow_span *span, void *argument, void *result)
{
    const tow_host_copy *copy = argument;
    (void)result;
    return tow_gpu_copy(span, copy->offset, copy->flat, copy->size, copy->into_span);
}

tow_status tow_gpu_span_copy(const tow_span *span, tow_host_copy *copy)
{
    static const tow_span_work work = {.run = run_copy};
    tow_status status = tow_gpu_span_run(span, &work, copy, 0);
    if (status == TOW_OK)
        tow_gpu_span_let_go(span);
    return status;
}

static tow_status run_fetch(const tow_span *span, void *argument, void *result)
{
    (void)argument;
    return tow_gpu_copy(span, 0, result, span->size, false);
}

static const tow_span_work fetching = {.run = run_fetch};

tow_status tow_gpu_span_fetch(const tow_span *span)
{
    return tow_gpu_span_run(span, &fetching, NULL, span->size);
}

void tow_gpu_span_prefetch(const tow_span *span)
{
    tow_span_request *request =
        tow_gpu_span_known_ready(span) ? add_request(span, &fetching, NULL, span->size) : NULL;
    if (request && run(&request->base) != TOW_OK)
        tow_gpu_span_let_go(span);
}
