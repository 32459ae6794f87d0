/* Any frames, from two peers, between any local ops. The links are stand-ins that do whatever
 * link.h allows, at moments that the input picks. */
#include "rig.h"

typedef struct fake {
    tow_link link;
    tow_poller poller;
    tow_peer *peer;
    bool full;   /* Refuses frames. */
    bool clings; /* Keeps buffers past a stop, and past a close. */
    bool gone;
    _Atomic uint64_t commits[2];
} fake;

static char scratch[3 << 17];

static bool send_frame(tow_link *link, const tow_frame *frame, const tow_span *payload)
{
    (void)frame;
    REQUIRE(!link->closing && payload->size <= TOW_PAYLOAD_MAX);
    tow_span_read(payload, 0, scratch, payload->size);
    link->wants_room |= ((fake *)link)->full;
    return !((fake *)link)->full;
}

static void expect(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor)
{
    REQUIRE(!link->closing && transfer->size <= transfer->span.size);
    tow_link_add_inbound(link, transfer);
    tow_buffer_descriptor_fill(descriptor, &transfer->span, transfer->size);
}

static void deliver(tow_link *link, tow_transfer *transfer)
{
    REQUIRE(!link->closing);
    REQUIRE(!transfer->remote.size || transfer->remote.size == transfer->size);
}

static bool stop(tow_link *link, tow_transfer *transfer)
{
    return rig_stop(link, transfer, ((fake *)link)->clings);
}

static void close_link(tow_link *link)
{
    REQUIRE(!link->closing);
    link->closing = true;
    tow_poller_disarm(link->engine, link->poller);
}

static bool usable(const fake *one)
{
    return !one->link.closing && !one->link.broken;
}

static unsigned poll_link(tow_poller *poller)
{
    fake *one = TOW_CONTAINER_OF(poller, fake, poller);
    tow_link *link = &one->link;
    tow_transfer *next = tow_transfer_first(&link->outbound);
    rig_touch_transfers(link);
    if (next && !one->full && usable(one))
        tow_link_sent(&link->outbound, next, next->size - next->done);
    if (!one->clings)
        rig_let_go(link);
    if (link->wants_room && !one->full && usable(one)) {
        link->wants_room = false;
        link->events->room(link->user);
    }
    tow_link_report(link);
    if (!link->closing || one->clings)
        return TOW_IDLE;
    one->gone = true;
    link->events->closed(link->user);
    tow_link_free(link);
    tow_poller_remove(poller);
    return TOW_WORKED;
}

static bool cool(tow_poller *poller)
{
    (void)poller;
    return true;
}

static void attach(fake *one, input *in)
{
    static const tow_link_methods methods = {.send = send_frame,
                                             .expect = expect,
                                             .deliver = deliver,
                                             .stop = stop,
                                             .close = close_link};
    *one = (fake){.poller = {.poll = poll_link, .arm = cool}};
    tow_engine_lock(&rig_node->engine);
    tow_link_init(&one->link, &methods, &rig_node->engine, &one->poller);
    if (choose(in, 2)) {
        one->link.inbound_commits = &one->commits[0];
        one->link.outbound_commits = &one->commits[1];
    }
    one->peer = rig_add_peer(&one->link, choose(in, 2));
    bool opens = choose(in, 8) != 7;
    for (size_t i = 0; opens && i < TOW_COUNT(opening_frames); i++)
        tow_link_dispatch(&one->link, &opening_frames[i], NULL, 0);
    tow_engine_unlock(&rig_node->engine);
}

static void wake(fake *one)
{
    tow_engine_lock(&rig_node->engine);
    if (!one->gone)
        tow_poller_disarm(&rig_node->engine, &one->poller);
    tow_engine_unlock(&rig_node->engine);
    rig_drive();
}

static void act_remotely(fake *one, input *in)
{
    unsigned choice = choose(in, 16);
    tow_span payload;
    tow_engine_lock(&rig_node->engine);
    if (choice == 15) {
        one->full = !one->full;
    } else if (choice == 14) {
        one->clings = !one->clings;
    } else if (choice == 13 && usable(one)) {
        tow_link_break(&one->link, "the input says so");
    } else if (choice == 12) {
        /* The peer counts an abort or a receipt, whose frame may follow. */
        bool aborts = choose(in, 2);
        one->commits[!aborts] += aborts ? UINT64_C(1) << 32 : 1;
    } else if (usable(one)) {
        tow_frame frame = take_frame(one->peer, in, &payload);
        tow_link_dispatch(&one->link, &frame, payload.data, payload.size);
    }
    tow_engine_unlock(&rig_node->engine);
    if (choice % 2)
        wake(one);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    input in = {bytes, size};
    fake links[2];
    rig_start(&in);
    for (size_t i = 0; i < TOW_COUNT(links); i++)
        attach(&links[i], &in);
    while (in.left) {
        unsigned choice = choose(&in, 8);
        fake *one = &links[choice >= 6];
        if (choice % 2)
            rig_act(&in, one->peer);
        else
            act_remotely(one, &in);
    }
    for (size_t i = 0; i < TOW_COUNT(links); i++) {
        links[i].clings = false;
        wake(&links[i]);
    }
    rig_finish();
    return 0;
}
