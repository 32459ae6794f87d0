/* What a peer says. Chance alone would seldom take a transfer to its end, so an input can also ask
 * for the frame that a sound peer might send next, or for that with one number wrong. */
#include "rig.h"

#include "bulk/gpu/state.h"
#include "message/state.h"

static struct iovec vectors[TOW_PAYLOAD_MAX / sizeof(struct iovec)];

const tow_frame opening_frames[] = {{.kind = TOW_FRAME_TERMS, .tag = 2048, .size = 5000},
                                    {.kind = TOW_PEER_FRAMES}};

uint32_t take_space(input *in)
{
    unsigned choice = choose(in, 256);
    return choice <= TOW_SPACES ? choice : 0;
}

static tow_frame any_frame(input *in, tow_span *payload)
{
    static const uint32_t layers[] = {
        TOW_LINK_FRAMES,        TOW_PEER_FRAMES, TOW_MESSAGE_FRAMES, TOW_MESSAGE_FRAMES + 4,
        TOW_MESSAGE_FRAMES + 8, TOW_GPU_FRAMES,  TOW_GPU_FRAMES + 4};
    unsigned choice = choose(in, 4 * TOW_COUNT(layers));
    tow_frame frame = {.kind = layers[choice / 4] + choice % 4};
    if (!frame.kind) {
        take_bytes(in, &frame, sizeof frame);
    } else {
        frame.arg = take_space(in);
        frame.id = take_number(in);
        frame.tag = take_number(in);
        frame.size = take_number(in);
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
    return (tow_frame){.kind = lends ? TOW_FRAME_START : TOW_FRAME_DATA,
                       .id = transfer->id,
                       .tag = transfer->done};
}

static tow_frame sound_frame(const tow_msg_peer *channel, input *in, tow_span *payload)
{
    const tow_list *inbound = &channel->peer.link->inbound;
    unsigned choice = choose(in, 4);
    *payload = tow_span_of(vectors, 0);
    if (choice < 2 && !tow_list_empty(inbound))
        return feed(TOW_CONTAINER_OF(inbound->next, tow_transfer, link), choice, in, payload);
    if (choice > 1 && !tow_list_empty(&channel->offered)) {
        *payload = describe_buffer(newest("send")->size, in);
        return (tow_frame){.kind = TOW_FRAME_CLAIM, .id = channel->last_id};
    }
    if (choice > 1 && !tow_list_empty(&channel->moving))
        return (tow_frame){.kind = TOW_FRAME_DONE, .id = channel->last_id};
    const tow_op *recv = newest("recv");
    return (tow_frame){TOW_FRAME_OFFER, recv->space, 1 + choose(in, 3), recv->tag,
                       recv->size ? recv->size : 40000};
}

static tow_frame next_of_ferry(const tow_gpu_pipeline *ferry, uint32_t number, input *in,
                               tow_span *payload)
{
    const tow_chunk *chunk = &ferry->out[number];
    if (!tow_list_empty(&ferry->asked))
        return (tow_frame){.kind = TOW_FRAME_READY - choose(in, 8) / 7,
                           .id = TOW_CONTAINER_OF(ferry->asked.next, tow_transfer, link)->id};
    if (chunk->whole && chunk->state == TOW_CHUNK_OFFERED) {
        *payload = describe_buffer(chunk->part.size, in);
        return (tow_frame){.kind = TOW_FRAME_TAKE, .arg = number};
    }
    if (chunk->whole || tow_list_empty(&ferry->receiving))
        return (tow_frame){.kind = TOW_FRAME_TAKEN, .arg = number};
    const tow_transfer *whole = TOW_CONTAINER_OF(ferry->receiving.next, tow_transfer, link);
    return (tow_frame){TOW_FRAME_CHUNK + (choose(in, 4) ? 0 : choose(in, TOW_GPU_PATHS + 1)),
                       number, whole->id, whole->done,
                       (whole->size - whole->done) >> choose(in, 2)};
}

/* The same from a peer whose buffers are on a GPU. */
static tow_frame ferry_frame(const tow_msg_peer *channel, input *in, tow_span *payload)
{
    const tow_list *inbound = &channel->peer.link->inbound;
    const tow_gpu_pipeline *ferry = channel->peer.protocol_states[TOW_GPU_PROTOCOL];
    *payload = tow_span_of(vectors, 0);
    if (ferry && choose(in, 4))
        return next_of_ferry(ferry, choose(in, TOW_CHUNKS), in, payload);
    if (!tow_list_empty(inbound))
        return (tow_frame){.kind = TOW_FRAME_BEGIN,
                           .id = TOW_CONTAINER_OF(inbound->next, tow_transfer, link)->id,
                           .tag = choose(in, 2) ? TOW_STAGED : choose(in, TOW_GPU_PATHS)};
    vectors[0] = (struct iovec){(void *)(uintptr_t)choose(in, TOW_GPU_PATHS), 0};
    payload->size = sizeof *vectors;
    return (tow_frame){.kind = TOW_FRAME_CLAIM, .id = channel->last_id};
}

tow_frame take_frame(const tow_peer *peer, input *in, tow_span *payload)
{
    unsigned choice = choose(in, 6);
    if (choice % 2 == 0 || !peer->link)
        return any_frame(in, payload);
    tow_frame frame =
        (choice == 5 ? ferry_frame : sound_frame)((const tow_msg_peer *)peer, in, payload);
    uint64_t *numbers[] = {&frame.id, &frame.tag, &frame.size, &vectors[1].iov_len};
    unsigned wrong = choose(in, 2 * TOW_COUNT(numbers));
    if (wrong >= TOW_COUNT(numbers))
        *numbers[wrong - TOW_COUNT(numbers)] += take_number(in);
    return frame;
}
