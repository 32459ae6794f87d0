/* The owner's side of an access: checking a fragment, moving its bytes, and answering. */
#include "region/target.h"
#include "bulk/gpu/gpu_node.h"
#include "region/expose.h"

/* Keeps a region from becoming free for as long as a request may touch it. */
typedef struct region_use {
    tow_list link;      /* In its region's `target_requests`. */
    tow_region *region; /* NULL once the request has left it. */
    struct target_request *request;
} region_use;

typedef struct target_request {
    tow_bulk bulk; /* Its span is the memory that the fragment names. */
    uint64_t id;
    tow_access_opcode opcode;
    bool moving;   /* It has a bulk that has not ended. */
    tow_list link; /* In its peer's `target_requests` or `answers`. */
    tow_region_peer *region_peer;
    tow_status status;
    uint64_t offset;       /* Of an atomic. */
    tow_gpu_atomic atomic; /* Its operands and result, in either kind of memory. */
    tow_poll_entry poll_entry;
    bool on_gpu;  /* The GPU thread has its atomic, and it holds the link. */
    bool carries; /* Its answer has the bytes of the span. */
    size_t use_count;
    region_use uses[]; /* With room for uses_allowed(). */
} target_request;

static void leave_regions(target_request *one)
{
    while (one->use_count) {
        region_use *use = &one->uses[--one->use_count];
        tow_list_remove(&use->link);
        if (use->region)
            tow_region_progress(use->region);
    }
}

static void drop(target_request *one)
{
    leave_regions(one);
    tow_list_remove(&one->poll_entry.link);
    tow_list_remove(&one->link);
    one->region_peer->target.target_request_count--;
    tow_span_free(&one->bulk.span);
    free(one);
}

void tow_target_requests_on_room(tow_region_peer *region_peer)
{
    TOW_LIST_EACH (entry, &region_peer->target.answers) {
        target_request *one = TOW_CONTAINER_OF(entry, target_request, link);
        tow_frame frame = {.answer = {TOW_FRAME_ANSWER, .fragment = one->id, .status = one->status,
                                      .old_value = one->atomic.old_value}};
        bool carries = one->carries && one->status == TOW_OK;
        if (!tow_peer_try(region_peer->peer, &frame, carries ? &one->bulk.span : &(tow_span){0}))
            return;
        if (one->status == TOW_OK && one->opcode <= TOW_WRITE)
            region_peer->regions->bytes_served += one->bulk.span.size;
        drop(one);
    }
}

static void answer(target_request *one)
{
    tow_region_peer *region_peer = one->region_peer;
    bool first = tow_list_empty(&region_peer->target.answers);
    if (!one->carries)
        leave_regions(one);
    tow_list_move(&region_peer->target.answers, &one->link);
    if (first)
        tow_target_requests_on_room(region_peer);
}

static void on_bulk_ended(tow_bulk *bulk, tow_bulk_result result)
{
    target_request *one = (target_request *)bulk;
    one->moving = false;
    if (result != TOW_BULK_DONE && one->status == TOW_OK)
        one->status = TOW_CANCELLED;
    if (result == TOW_BULK_LOST)
        drop(one);
    else
        answer(one);
}

void tow_target_requests_on_gone(tow_region_peer *region_peer)
{
    TOW_LIST_EACH (entry, &region_peer->target.target_requests)
        drop(TOW_CONTAINER_OF(entry, target_request, link));
    TOW_LIST_EACH (entry, &region_peer->target.answers)
        drop(TOW_CONTAINER_OF(entry, target_request, link));
}

/* Fails the requests of a region that closes. Sending an answer may drop other requests of the
 * region, so the answers are sent only after the walk over its list. */
void tow_target_requests_evict(tow_region *region)
{
    tow_list aborted;
    tow_list_init(&aborted);
    TOW_LIST_EACH (entry, &region->target_requests) {
        region_use *use = TOW_CONTAINER_OF(entry, region_use, link);
        target_request *one = use->request;
        one->status = TOW_NOT_FOUND;
        if (one->on_gpu || (one->moving && !tow_bulk_abort(&one->bulk)))
            continue;
        use->region = NULL;
        tow_list_remove(entry);
        if (one->moving)
            tow_list_append(&aborted, entry);
        one->moving = false; /* It may use this region more than once. */
    }
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): each leaves `aborted` in turn.
    for (tow_list *entry; (entry = tow_list_pop(&aborted));) {
        target_request *one = TOW_CONTAINER_OF(entry, region_use, link)->request;
        tow_peer *peer = one->region_peer->peer;
        on_bulk_ended(&one->bulk, TOW_BULK_CANCELLED);
        tow_peer_advance(peer);
    }
}

static size_t rows_in(const tow_frame *frame)
{
    return frame->access.rows & ~(uint32_t)TOW_FRAGMENT_ON_GPU;
}

/* Each region takes at least one row, and each but the first another to name it. */
static size_t uses_allowed(const tow_frame *frame)
{
    return frame->kind == TOW_FRAME_ATOMIC ? 1 : 1 + rows_in(frame) / 2;
}

static int device_of(const tow_region *region)
{
    const tow_span *span = &region->mr.span;
    return span->pieces && span->mem_attrs ? span->mem_attrs->device : -1;
}

static tow_status enter_region(target_request *one, const tow_frame *frame, uint64_t id)
{
    tow_region *region = tow_region_find(one->region_peer->regions, id);
    if (!region)
        return TOW_NOT_FOUND;
    if (one->opcode != TOW_READ && !region->mr.writable)
        return TOW_ACCESS_DENIED;
    if (one->opcode <= TOW_WRITE && tow_span_on_gpu(&region->mr.span) &&
        !(frame->access.rows & TOW_FRAGMENT_ON_GPU))
        return TOW_UNSUPPORTED;
    if (one->use_count == uses_allowed(frame) ||
        (one->use_count && device_of(region) != device_of(one->uses->region)))
        return TOW_UNSUPPORTED;
    region_use *use = &one->uses[one->use_count++];
    *use = (region_use){.region = region, .request = one};
    tow_list_append(&region->target_requests, &use->link);
    return TOW_OK;
}

/* A request that was evicted meanwhile has its status, which stands unless it was applied. */
static bool poll_gpu_atomic(tow_poll_entry *poll_entry)
{
    target_request *one = TOW_CONTAINER_OF(poll_entry, target_request, poll_entry);
    tow_peer *peer = one->region_peer->peer;
    bool ending = tow_peer_state_of(peer) >= TOW_PEER_ENDING;
    tow_status status =
        tow_gpu_atomic_step(&one->atomic, &one->bulk.span, ending || one->status != TOW_PENDING);
    if (status == TOW_PENDING) {
        tow_gpu_poll_later(peer->cm, poll_entry);
        return false;
    }
    one->on_gpu = false;
    tow_link_unhold(peer->link);
    if (status == TOW_OK)
        one->status = TOW_OK;
    else if (status != TOW_CANCELLED)
        tow_link_break(peer->link, "this side %s", tow_last_error());
    if (!ending && one->status != TOW_PENDING) {
        answer(one);
        tow_peer_advance(peer);
    }
    return true;
}

/* The request is answered later, unless this fails. */
static tow_status start_gpu_atomic(target_request *one, const tow_span *span)
{
    tow_peer *peer = one->region_peer->peer;
    if (!tow_span_append(&one->bulk.span, &(size_t){0}, span, one->offset, sizeof(uint64_t)) ||
        tow_gpu_atomic_step(&one->atomic, &one->bulk.span, false) != TOW_PENDING)
        return TOW_NO_MEMORY;
    one->on_gpu = true;
    tow_link_hold(peer->link);
    tow_gpu_poll_later(peer->cm, &one->poll_entry);
    return TOW_PENDING;
}

static tow_status apply_atomic(target_request *one)
{
    const tow_span *span = &one->uses->region->mr.span;
    struct iovec word;
    size_t size = sizeof(uint64_t);
    if (span->size < size || one->offset > span->size - size)
        return TOW_OUT_OF_BOUNDS;
    tow_span_slice(span, one->offset, &size, &word, 1);
    if (size != sizeof(uint64_t) || (uintptr_t)word.iov_base % size)
        return TOW_OUT_OF_BOUNDS;
    if (tow_span_on_gpu_at(span, one->offset))
        return start_gpu_atomic(one, span);
    one->atomic.old_value = tow_atomic_apply(word.iov_base, one->opcode, one->atomic.operands);
    return TOW_OK;
}

/* Each row is read once, since the peer may be able to change it. */
static tow_status read_rows(target_request *one, const tow_frame *frame, const char *rows)
{
    tow_span *view = &one->bulk.span;
    size_t capacity = 0;
    for (size_t i = 0; i < rows_in(frame); i++) {
        tow_row row;
        memcpy(&row, rows + i * sizeof row, sizeof row);
        tow_status status = row.length ? TOW_OK : enter_region(one, frame, row.offset);
        if (status != TOW_OK)
            return status;
        if (!row.length)
            continue;
        const tow_span *whole = &one->uses[one->use_count - 1].region->mr.span;
        if (row.length > frame->access.size - view->size || row.length > whole->size ||
            row.offset > whole->size - row.length)
            return TOW_OUT_OF_BOUNDS;
        if (!tow_span_append(view, &capacity, whole, row.offset, row.length))
            return TOW_NO_MEMORY;
    }
    one->bulk.size = view->size;
    return view->size == frame->access.size ? TOW_OK : TOW_OUT_OF_BOUNDS;
}

static void start_moving(target_request *one)
{
    static const tow_bulk_kind kind = {.ended = on_bulk_ended, .revocable = true};
    one->moving = true;
    (one->opcode == TOW_READ ? tow_bulk_offer : tow_bulk_pull)(
        one->region_peer->peer, &one->bulk, tow_fragment_bulk_id(one->id, one->opcode), &kind);
}

/* An ATOMIC frame has its fragment and its region where a READ or a WRITE has them. */
static void serve(target_request *one, const tow_frame *frame, const char *payload)
{
    tow_access_opcode opcode = one->opcode;
    size_t rows_size = rows_in(frame) * sizeof(tow_row);
    one->status = enter_region(one, frame, frame->access.region);
    if (opcode > TOW_WRITE) {
        one->offset = frame->atomic.offset;
        one->atomic.opcode = opcode;
        memcpy(one->atomic.operands, payload, sizeof one->atomic.operands);
    }
    if (one->status == TOW_OK)
        one->status = opcode > TOW_WRITE ? apply_atomic(one) : read_rows(one, frame, payload);
    if (one->status == TOW_OK && opcode <= TOW_WRITE) {
        if (!tow_fragment_is_small(opcode, frame->access.rows, frame->access.size)) {
            start_moving(one);
            return;
        }
        if (opcode == TOW_WRITE)
            tow_span_write(&one->bulk.span, 0, payload + rows_size, frame->access.size);
        one->carries = opcode == TOW_READ;
    }
    if (one->status != TOW_PENDING)
        answer(one);
}

static bool well_formed(const tow_frame *frame, tow_access_opcode opcode, size_t size)
{
    size_t rows = rows_in(frame), rows_size = rows * sizeof(tow_row);
    if (frame->kind == TOW_FRAME_ATOMIC)
        return (opcode == TOW_FETCH_ADD || opcode == TOW_COMPARE_SWAP) &&
               size == 2 * sizeof(uint64_t);
    if (rows > TOW_FRAGMENT_ROWS || rows_size > size || !frame->access.size ||
        frame->access.size > TOW_FRAGMENT_BYTES)
        return false;
    return opcode == TOW_READ ||
           size - rows_size ==
               (tow_fragment_is_small(opcode, frame->access.rows, frame->access.size)
                    ? frame->access.size
                    : 0);
}

void tow_target_requests_on_frame(tow_region_peer *region_peer, const tow_frame *frame,
                                  const void *payload, size_t size)
{
    tow_access_opcode opcode = frame->kind == TOW_FRAME_READ ? TOW_READ
                               : frame->kind == TOW_FRAME_WRITE
                                   ? TOW_WRITE
                                   : (tow_access_opcode)frame->atomic.opcode;
    if (!well_formed(frame, opcode, size) ||
        region_peer->target.target_request_count == TOW_FRAGMENTS_MAX ||
        region_peer->peer->heard_bye) {
        tow_peer_lose(region_peer->peer, "it asked wrongly for a region's bytes");
        return;
    }
    target_request *one = malloc(sizeof *one + uses_allowed(frame) * sizeof *one->uses);
    if (!one) {
        tow_region_peer_out_of_memory(region_peer);
        return;
    }
    *one = (target_request){
        .id = frame->access.fragment, .opcode = opcode, .region_peer = region_peer};
    tow_poll_entry_init(&one->poll_entry, poll_gpu_atomic);
    tow_list_append(&region_peer->target.target_requests, &one->link);
    region_peer->target.target_request_count++;
    serve(one, frame, payload);
}
