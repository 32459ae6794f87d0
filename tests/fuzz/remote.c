/* What a peer says. Chance alone would seldom take a transfer to its end, so an input can also ask
 * for the frame that a sound peer might send next, or for that with one number wrong. */
#include "rig.h"

#include "bulk/gpu/state.h"
#include "bulk/state.h"
#include "message/state.h"

static struct iovec vectors[TOW_PAYLOAD_MAX / sizeof(struct iovec)];

const tow_frame opening_frames[] = {
    {.credit = {TOW_FRAME_TERMS, .medium_max = 8192, .eager_max = 2048, .amount = 12000}},
    {.kind = TOW_PEER_FRAMES}};

uint32_t take_space(input *in)
{
    unsigned choice = choose(in, 256);
    return choice <= TOW_SPACES ? choice : 0;
}

static tow_frame any_frame(input *in, tow_span *payload)
{
    static const uint32_t layers[] = {
        TOW_LINK_FRAMES, TOW_PEER_FRAMES,     TOW_MESSAGE_FRAMES, TOW_MESSAGE_FRAMES + 4,
        TOW_BULK_FRAMES, TOW_BULK_FRAMES + 4, TOW_GPU_FRAMES,     TOW_GPU_FRAMES + 4};
    unsigned choice = choose(in, 4 * TOW_COUNT(layers));
    tow_frame frame = {.kind = layers[choice / 4] + choice % 4};
    if (!frame.kind) {
        take_bytes(in, &frame, sizeof frame);
    } else {
        frame.word = take_space(in);
        frame.words[0] = take_number(in);
        if (frame.kind >= TOW_BULK_FRAMES && frame.kind < TOW_REGION_FRAMES)
            frame.words[0] =
                TOW_BULK_ID(choose(in, 4) ? TOW_MESSAGE_FRAMES : TOW_GPU_FRAMES, frame.words[0]);
        frame.words[1] = take_number(in);
        frame.words[2] = take_number(in);
    }
    size_t count = choose(in, 4);
    memset(vectors, 0, 4 * sizeof *vectors);
    for (size_t i = 0; i < count; i++) {
        vectors[i].iov_base = (void *)(uintptr_t)take_number(in);
        vectors[i].iov_len = take_number(in);
    }
    size_t size = count ? count * sizeof *vectors : take_number(in) % (sizeof vectors + 1);
    /* Bytes that are no list end with the array, so that reading past them shows. */
    *payload = tow_span_of((char *)vectors + (count ? 0 : sizeof vectors - size), size);
    return frame;
}

static tow_span describe_buffer(uint64_t size, input *in)
{
    uint64_t cut = take_number(in) % (size + 1);
    vectors[0] = (struct iovec){(void *)0x1000000, cut};
    vectors[1] = (struct iovec){(void *)0x2000000, size - cut};
    return tow_span_of(vectors, 2 * sizeof *vectors);
}

static const tow_op *newest(const char *kind)
{
    static const tow_op none = {.size = 40000};
    const tow_op *found = &none;
    TOW_LIST_EACH (entry, &rig_node->engine.ops)
        if (!strcmp(TOW_CONTAINER_OF(entry, tow_op, link)->kind->name, kind))
            found = TOW_CONTAINER_OF(entry, tow_op, link);
    return found;
}

static tow_frame feed(const tow_transfer *transfer, bool lends, input *in, tow_span *payload)
{
    *payload = lends
                   ? describe_buffer(transfer->size, in)
                   : tow_span_of(vectors, TOW_MIN(transfer->size - transfer->done, sizeof vectors));
    return (tow_frame){.data = {lends ? TOW_FRAME_START : TOW_FRAME_DATA, .transfer = transfer->id,
                                .offset = transfer->done}};
}

/* The oldest or the newest bulk in that direction, or NULL. */
static const tow_bulk *take_bulk(const tow_msg_peer *msg_peer, bool inbound, input *in)
{
    const tow_bulk *found = NULL;
    bool wants_newest = choose(in, 2);
    TOW_LIST_EACH (entry, &msg_peer->bulk.bulks) {
        const tow_bulk *bulk = TOW_CONTAINER_OF(entry, tow_bulk, member);
        if (bulk->inbound == inbound && (wants_newest || !found))
            found = bulk;
    }
    return found;
}

static tow_frame answer_offer(const tow_bulk *bulk, input *in, tow_span *payload)
{
    uint64_t id = tow_bulk_id(bulk);
    bool gives_up = choose(in, 4) == 3;
    if (bulk->abandoned && choose(in, 2))
        return (tow_frame){.bulk = {TOW_FRAME_WITHDRAWN, .id = id}};
    if (tow_bulk_moving(bulk))
        return (tow_frame){.fin = {TOW_FRAME_BULK_FIN,
                                   .result = gives_up ? TOW_FIN_ABANDONED : TOW_FIN_RECEIVED,
                                   .id = id}};
    if (gives_up)
        return (tow_frame){.fin = {TOW_FRAME_BULK_FIN, .result = TOW_FIN_DISCARDED, .id = id}};
    if (!choose(in, 2))
        *payload = describe_buffer(bulk->size, in);
    uint64_t transfer = take_number(in);
    return (tow_frame){
        .cts = {TOW_FRAME_CTS, .takes_first_chunk = transfer % 2, .id = id, .transfer = transfer}};
}

static tow_frame sound_frame(const tow_msg_peer *msg_peer, input *in, tow_span *payload)
{
    const tow_transfer *inbound = rig_inbound(msg_peer->peer.link);
    unsigned choice = choose(in, 5);
    const tow_bulk *bulk = choice > 1 ? take_bulk(msg_peer, choice == 4, in) : NULL;
    *payload = tow_span_of(vectors, 0);
    if (choice < 2 && inbound)
        return feed(inbound, choice, in, payload);
    if (bulk && bulk->inbound && msg_peer->peer.link->first_chunk && choose(in, 2)) {
        payload->size = take_number(in) % sizeof vectors;
        return (tow_frame){.bulk = {TOW_FRAME_FIRST_CHUNK, .id = tow_bulk_id(bulk)}};
    }
    if (bulk && bulk->inbound)
        return (tow_frame){.withdraw = {TOW_FRAME_WITHDRAW + choose(in, 2),
                                        .even_if_moving = choose(in, 2), .id = tow_bulk_id(bulk)}};
    if (bulk)
        return answer_offer(bulk, in, payload);
    const tow_op *recv = newest("recv");
    return (tow_frame){.rts = {TOW_FRAME_RTS, .space = recv->space, .id = 1 + choose(in, 3),
                               .tag = recv->tag, .size = recv->size ? recv->size : 40000}};
}

static tow_frame next_of_pipeline(const tow_gpu_pipeline *pipeline, uint32_t number, input *in,
                                  tow_span *payload)
{
    const tow_chunk *chunk = &pipeline->out[number];
    const tow_transfer *asked = tow_transfer_first(&pipeline->asked);
    const tow_transfer *whole = tow_transfer_first(&pipeline->receiving);
    if (asked)
        return (tow_frame){.gpu = {TOW_FRAME_READY - choose(in, 8) / 7, .transfer = asked->id}};
    if (chunk->has_bulk && choose(in, 4))
        return answer_offer(&chunk->bulk, in, payload);
    if (chunk->state != TOW_CHUNK_FREE || !whole)
        return (tow_frame){.gpu = {TOW_FRAME_TAKEN, .chunk = number}};
    return (tow_frame){
        .chunk = {TOW_FRAME_CHUNK + (choose(in, 4) ? 0 : choose(in, TOW_GPU_PATHS + 1)),
                  .number = number, .transfer = whole->id, .offset = whole->done,
                  .size = (whole->size - whole->done) >> choose(in, 2)}};
}

/* The same from a peer whose buffers are on a GPU. */
static tow_frame gpu_frame(const tow_msg_peer *msg_peer, input *in, tow_span *payload)
{
    const tow_transfer *inbound = rig_inbound(msg_peer->peer.link);
    const tow_gpu_pipeline *pipeline = msg_peer->peer.protocol_states[TOW_GPU_PROTOCOL];
    *payload = tow_span_of(vectors, 0);
    if (pipeline && choose(in, 4))
        return next_of_pipeline(pipeline, choose(in, TOW_CHUNKS), in, payload);
    if (inbound)
        return (tow_frame){.begin = {TOW_FRAME_BEGIN, .transfer = inbound->id,
                                     .path = choose(in, 2) ? TOW_STAGED : choose(in, TOW_GPU_PATHS),
                                     .gpu = choose(in, 2), .head = inbound->size >> choose(in, 4)}};
    vectors[0] = (struct iovec){(void *)(uintptr_t)choose(in, TOW_GPU_PATHS), 0};
    payload->size = sizeof *vectors;
    return (tow_frame){
        .cts = {TOW_FRAME_CTS, .id = TOW_BULK_ID(TOW_MESSAGE_FRAMES, msg_peer->out.last_id)}};
}

tow_frame take_frame(const tow_peer *peer, input *in, tow_span *payload)
{
    unsigned choice = choose(in, 6);
    if (choice % 2 == 0 || !peer->link)
        return any_frame(in, payload);
    tow_frame frame =
        (choice == 5 ? gpu_frame : sound_frame)((const tow_msg_peer *)peer, in, payload);
    uint64_t *numbers[] = {&frame.words[0], &frame.words[1], &frame.words[2], &vectors[1].iov_len};
    unsigned wrong = choose(in, 2 * TOW_COUNT(numbers));
    if (wrong >= TOW_COUNT(numbers))
        *numbers[wrong - TOW_COUNT(numbers)] += take_number(in);
    return frame;
}
