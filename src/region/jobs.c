/* The owner's side of an access: checking a leg, moving its bytes, and answering. */
#include "core/gpu/gpu.h"
#include "region/state.h"

typedef struct job {
    tow_haul haul;
    tow_list link; /* In its side's jobs or answers. */
    tow_list of_region;
    tow_side *side;
    tow_region *region; /* For as long as the job may touch it. */
    tow_status status;
    uint64_t offset, operands[2], old_value; /* Of an atomic. */
    tow_vigil vigil;                         /* While an atomic waits for its region's stream. */
    bool carries;                            /* Its answer has the bytes of the span. */
} job;

static void leave_region(job *one)
{
    tow_region *region = one->region;
    one->region = NULL;
    tow_list_remove(&one->of_region);
    if (region)
        tow_region_review(region);
}

static void drop(job *one)
{
    leave_region(one);
    tow_list_remove(&one->vigil.link);
    tow_list_remove(&one->link);
    one->side->job_count--;
    tow_haul_free(&one->haul);
}

void tow_jobs_on_room(tow_side *side)
{
    TOW_LIST_EACH (entry, &side->answers) {
        job *one = TOW_OWNER(entry, job, link);
        tow_frame frame = {TOW_FRAME_ANSWER, 0, one->haul.id, one->status, one->old_value};
        bool carries = one->carries && one->status == TOW_OK;
        if (!tow_peer_try(side->peer, &frame, carries ? &one->haul.transfer.span : &(tow_span){0}))
            return;
        drop(one);
    }
}

static void answer(job *one)
{
    tow_side *side = one->side;
    bool first = tow_list_empty(&side->answers);
    if (!one->carries)
        leave_region(one);
    tow_list_move(&side->answers, &one->link);
    if (first)
        tow_jobs_on_room(side);
}

void tow_jobs_on_moved(tow_side *side, tow_haul *haul)
{
    (void)side;
    answer((job *)haul);
}

void tow_jobs_on_gone(tow_side *side)
{
    TOW_LIST_EACH (entry, &side->jobs)
        drop(TOW_OWNER(entry, job, link));
    TOW_LIST_EACH (entry, &side->answers)
        drop(TOW_OWNER(entry, job, link));
}

void tow_jobs_evict(tow_region *region)
{
    TOW_LIST_EACH (entry, &region->jobs) {
        job *one = TOW_OWNER(entry, job, of_region);
        one->status = TOW_NOT_FOUND;
        if (!tow_haul_divert(&one->haul, one->side->peer))
            continue;
        one->region = NULL;
        tow_list_remove(entry);
    }
}

static size_t rows_in(const tow_frame *frame)
{
    return frame->channel & ~(uint32_t)TOW_LEG_ON_GPU;
}

static tow_status enter_region(job *one, const tow_frame *frame)
{
    tow_region *region = tow_region_find(one->side->regions, frame->tag);
    if (!region)
        return TOW_NOT_FOUND;
    if (one->haul.verb != TOW_READ && !region->exposure.writable)
        return TOW_ACCESS_DENIED;
    if (one->haul.verb <= TOW_WRITE && tow_span_on_gpu(&region->exposure.span) &&
        !(frame->channel & TOW_LEG_ON_GPU))
        return TOW_UNSUPPORTED;
    one->region = region;
    tow_list_append(&region->jobs, &one->of_region);
    return TOW_OK;
}

static void operate(job *one, _Atomic uint64_t *target)
{
    one->old_value = one->operands[1];
    if (one->haul.verb == TOW_FETCH_ADD)
        one->old_value = atomic_fetch_add(target, one->operands[0]);
    else
        atomic_compare_exchange_strong(target, &one->old_value, one->operands[0]);
}

/* TOW_PENDING if the job is not to be answered now. */
static tow_status operate_on_gpu(job *one, const tow_span *span)
{
    tow_peer *peer = one->side->peer;
    _Atomic uint64_t word = 0;
    tow_status status = tow_gpu_span_ready(span);
    if (status == TOW_OK)
        status = tow_gpu_copy(span, one->offset, (char *)&word, sizeof word, false);
    if (status == TOW_OK) {
        operate(one, &word);
        if (word != one->old_value)
            status = tow_gpu_copy(span, one->offset, (char *)&word, sizeof word, true);
    }
    if (status == TOW_PENDING)
        tow_vigil_keep(&one->vigil, &peer->roster->lookout);
    else if (status != TOW_OK)
        tow_link_break(peer->link, "this side %s", tow_last_error());
    return status == TOW_OK ? TOW_OK : TOW_PENDING;
}

static tow_status apply_atomic(job *one)
{
    const tow_span *span = &one->region->exposure.span;
    struct iovec word;
    size_t size = sizeof(uint64_t);
    if (span->size < size || one->offset > span->size - size)
        return TOW_OUT_OF_BOUNDS;
    tow_span_slice(span, one->offset, &size, &word, 1);
    if (size != sizeof(uint64_t) || (uintptr_t)word.iov_base % size)
        return TOW_OUT_OF_BOUNDS;
    if (tow_span_on_gpu(span) &&
        span->marks->each[tow_span_piece_at(span, one->offset) - span->pieces].on_gpu)
        return operate_on_gpu(one, span);
    operate(one, word.iov_base);
    return TOW_OK;
}

/* A job that was evicted meanwhile has its status, and no region. */
static bool resume_atomic(tow_vigil *vigil)
{
    job *one = TOW_OWNER(vigil, job, vigil);
    if (one->region)
        one->status = apply_atomic(one);
    if (one->status == TOW_PENDING)
        return false;
    tow_peer *peer = tow_peer_ref(one->side->peer);
    answer(one);
    tow_peer_advance(peer);
    tow_peer_unref(peer);
    return true;
}

/* Each row is read once, since the peer may be able to change it. */
static tow_status read_rows(job *one, const tow_frame *frame, const char *rows)
{
    const tow_span *whole = &one->region->exposure.span;
    tow_span *view = &one->haul.transfer.span;
    size_t capacity = 0;
    for (size_t i = 0; i < rows_in(frame); i++) {
        tow_row row;
        memcpy(&row, rows + i * sizeof row, sizeof row);
        if (row.length > frame->size - view->size || row.length > whole->size ||
            row.offset > whole->size - row.length)
            return TOW_OUT_OF_BOUNDS;
        if (!tow_span_append(view, &capacity, whole, row.offset, row.length))
            return TOW_NO_MEMORY;
    }
    one->haul.transfer.size = view->size;
    return view->size == frame->size ? TOW_OK : TOW_OUT_OF_BOUNDS;
}

static void start_moving(job *one, const char *ticket, size_t ticket_size)
{
    tow_peer *peer = one->side->peer;
    tow_transfer *transfer = &one->haul.transfer;
    one->haul.moving = true;
    if (one->haul.verb == TOW_READ) {
        tow_transfer_deliver(peer, transfer, ticket, ticket_size);
        transfer->divertible = true;
        return;
    }
    tow_ticket ours;
    tow_transfer_expect(peer, transfer, &ours);
    tow_peer_signal(peer, &(tow_frame){.kind = TOW_FRAME_GO, .id = one->haul.id}, ours.pieces,
                    ours.count * sizeof *ours.pieces);
}

static void serve(job *one, const tow_frame *frame, const char *payload, size_t size)
{
    tow_verb verb = one->haul.verb;
    size_t rows_size = rows_in(frame) * sizeof(tow_row);
    one->status = enter_region(one, frame);
    if (verb > TOW_WRITE) {
        one->offset = frame->size;
        memcpy(one->operands, payload, sizeof one->operands);
    }
    if (one->status == TOW_OK)
        one->status = verb > TOW_WRITE ? apply_atomic(one) : read_rows(one, frame, payload);
    if (one->status == TOW_OK && verb <= TOW_WRITE) {
        if (!tow_leg_is_small(verb, frame->channel, frame->size)) {
            start_moving(one, payload + rows_size, size - rows_size);
            return;
        }
        if (verb == TOW_WRITE)
            tow_span_write(&one->haul.transfer.span, 0, payload + rows_size, frame->size);
        one->carries = verb == TOW_READ;
    }
    if (one->status != TOW_PENDING)
        answer(one);
}

static bool well_formed(const tow_frame *frame, tow_verb verb, size_t size)
{
    size_t rows = rows_in(frame), rows_size = rows * sizeof(tow_row);
    if (frame->kind == TOW_FRAME_ATOMIC)
        return (verb == TOW_FETCH_ADD || verb == TOW_COMPARE_SWAP) && size == 2 * sizeof(uint64_t);
    if (rows > TOW_LEG_ROWS || rows_size > size || !frame->size || frame->size > TOW_LEG_BYTES)
        return false;
    return verb == TOW_READ ||
           size - rows_size ==
               (tow_leg_is_small(verb, frame->channel, frame->size) ? frame->size : 0);
}

static job *find_moving(const tow_side *side, uint64_t id)
{
    TOW_LIST_EACH (entry, &side->jobs)
        if (TOW_OWNER(entry, job, link)->haul.id == id)
            return TOW_OWNER(entry, job, link);
    return NULL;
}

static void on_read_done(tow_side *side, uint64_t id)
{
    job *one = find_moving(side, id);
    if (!one || one->haul.verb != TOW_READ) {
        tow_peer_lose(side->peer, "it finished a read that it had not begun");
    } else if (tow_transfer_drop(side->peer, &one->haul.transfer)) {
        one->haul.moving = false;
        answer(one);
    }
}

void tow_jobs_on_frame(tow_side *side, const tow_frame *frame, const void *payload, size_t size)
{
    if (frame->kind == TOW_FRAME_READ_DONE) {
        on_read_done(side, frame->id);
        return;
    }
    tow_verb verb = frame->kind == TOW_FRAME_READ    ? TOW_READ
                    : frame->kind == TOW_FRAME_WRITE ? TOW_WRITE
                                                     : (tow_verb)frame->channel;
    if (!well_formed(frame, verb, size) || side->job_count == TOW_LEGS_MAX ||
        side->peer->heard_bye) {
        tow_peer_lose(side->peer, "it asked wrongly for a region's bytes");
        return;
    }
    job *one = malloc(sizeof *one);
    if (!one) {
        tow_side_out_of_memory(side);
        return;
    }
    *one = (job){.side = side};
    tow_haul_init(&one->haul, frame->id, verb, true);
    tow_list_init(&one->of_region);
    tow_vigil_init(&one->vigil, resume_atomic);
    tow_list_append(&side->jobs, &one->link);
    side->job_count++;
    serve(one, frame, payload, size);
}
