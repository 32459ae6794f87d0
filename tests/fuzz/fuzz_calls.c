/* Calls between two peers that are the two ends of one stand-in link. The input decides when frames
 * pass, and may forge or alter them. Until it does, neither end may find fault with the other, and
 * each reply must be that of its own call. */
#include "rig.h"

#include "rpc/state.h"

enum { SLOTS = 6 };

typedef struct letter {
    tow_list link;
    tow_frame frame;
    size_t size;
    char payload[];
} letter;

typedef struct end {
    tow_link link;
    tow_poller poller;
    tow_peer *peer;
    tow_list inbox;
    bool full;   /* Refuses frames. */
    bool clings; /* Keeps buffers past a stop, and past a close. */
    bool gone;
} end;

/* A request is `size` times one byte, and so is its reply. */
typedef struct slot {
    tow_op *op;
    char *buffer;
    char byte;
    enum { CALL, TAKE, OTHER } kind;
} slot;

static const char *const names[] = {"a", "b"};
static end ends[2];
static slot slots[SLOTS];
static bool honest;

static void post(end *to, const tow_frame *frame, const tow_span *payload, size_t at, size_t size)
{
    letter *one = malloc(sizeof *one + size);
    REQUIRE(one && size <= TOW_PAYLOAD_MAX);
    one->frame = *frame;
    one->size = size;
    tow_span_read(payload, at, one->payload, size);
    tow_list_append(&to->inbox, &one->link);
}

static end *other(const end *one)
{
    return &ends[one == ends];
}

static bool send_frame(tow_link *link, const tow_frame *frame, const tow_span *payload)
{
    end *one = (end *)link;
    REQUIRE(!link->closing);
    link->wants_room |= one->full;
    if (!one->full)
        post(other(one), frame, payload, 0, payload->size);
    return !one->full;
}

static void expect(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor)
{
    REQUIRE(!link->closing && transfer->size <= transfer->span.size);
    tow_link_add_inbound(link, transfer);
    descriptor->count = 0;
}

static void deliver(tow_link *link, tow_transfer *transfer)
{
    REQUIRE(!link->closing && transfer->size <= transfer->span.size);
}

static bool stop(tow_link *link, tow_transfer *transfer)
{
    return rig_stop(link, transfer, ((end *)link)->clings);
}

static void close_link(tow_link *link)
{
    link->closing = true;
    tow_poller_disarm(link->engine, link->poller);
}

static bool usable(const end *one)
{
    return !one->link.closing && !one->link.broken;
}

static void move_on(end *one)
{
    tow_transfer *transfer = tow_transfer_first(&one->link.outbound);
    rig_touch_transfers(&one->link);
    if (transfer && usable(one) && !one->full) {
        tow_frame frame = {
            .data = {TOW_FRAME_DATA, .transfer = transfer->id, .offset = transfer->done}};
        size_t size = TOW_MIN(transfer->size - transfer->done, TOW_PAYLOAD_MAX);
        post(other(one), &frame, &transfer->span, transfer->done, size);
        tow_link_sent(&one->link.outbound, transfer, size);
    }
    if (!one->clings)
        rig_let_go(&one->link);
}

static unsigned poll_link(tow_poller *poller)
{
    end *one = TOW_CONTAINER_OF(poller, end, poller);
    tow_link *link = &one->link;
    move_on(one);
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

static bool read_one(end *one)
{
    letter *next = usable(one) ? (letter *)tow_list_pop(&one->inbox) : NULL;
    if (next) {
        tow_link_dispatch(&one->link, &next->frame, next->payload, next->size);
        REQUIRE(!honest || (!one->link.broken && !*one->peer->why));
        free(next);
    } else if (usable(one) && other(one)->gone) {
        tow_link_break(&one->link, "it has gone");
    }
    return next;
}

static void read_all(void)
{
    while (read_one(&ends[0]) || read_one(&ends[1]))
        continue;
}

static void wake(void)
{
    tow_engine_lock(&rig_node->engine);
    for (end *one = ends; one < ends + 2; one++)
        if (!one->gone)
            tow_poller_disarm(&rig_node->engine, &one->poller);
    tow_engine_unlock(&rig_node->engine);
    rig_drive();
}

static void pass_all(void)
{
    wake();
    tow_engine_lock(&rig_node->engine);
    read_all();
    tow_engine_unlock(&rig_node->engine);
}

static uint32_t take_kind(input *in)
{
    unsigned choice = choose(in, 13);
    return choice < 7 ? TOW_RPC_FRAMES + choice : TOW_BULK_FRAMES + choice - 7;
}

static void forge(end *to, input *in)
{
    static const char zeros[TOW_PAYLOAD_MAX];
    uint64_t number = take_number(in), key;
    tow_name_key(names[0], &key);
    tow_frame frame = {.request = {take_kind(in), .one_way = choose(in, 3), .id = take_number(in),
                                   .tag = take_number(in),
                                   .name_key = choose(in, 2) ? key : take_number(in)}};
    if (frame.kind < TOW_RPC_FRAMES)
        frame.bulk.id = TOW_BULK_ID(TOW_RPC_FRAMES, frame.bulk.id);
    tow_span payload = choose(in, 2) ? tow_span_of(&number, sizeof number)
                                     : tow_span_of(zeros, number % (sizeof zeros + 1));
    post(to, &frame, &payload, 0, payload.size);
}

static void alter(letter *next, input *in)
{
    uint64_t *numbers[] = {&next->frame.words[0], &next->frame.words[1], &next->frame.words[2]};
    if (choose(in, 2))
        *numbers[choose(in, TOW_COUNT(numbers))] += take_number(in);
    else
        next->frame.kind = take_kind(in);
}

static void act_on_link(end *one, input *in)
{
    unsigned choice = choose(in, 16);
    tow_engine_lock(&rig_node->engine);
    honest &= choice < 14;
    if (choice == 15)
        forge(one, in);
    else if (choice == 14 && !tow_list_empty(&one->inbox))
        alter((letter *)one->inbox.next, in);
    else if (choice == 13)
        one->full = !one->full;
    else if (choice == 12)
        one->clings = !one->clings;
    else if (choice >= 6)
        read_one(one);
    else
        read_all();
    tow_engine_unlock(&rig_node->engine);
    for (unsigned round = 0; choice < 3 && round < 2 * choice + 1; round++)
        pass_all();
    if (choice % 2 == 0)
        wake();
}

static tow_buffer fill(slot *one, char byte, input *in)
{
    size_t size = take_number(in) % (3 * TOW_PAYLOAD_MAX) + 1;
    one->byte = byte;
    one->buffer = memset(malloc(size), byte, size);
    return tow_host_buffer(one->buffer, size);
}

static void check_bytes(const tow_op *op, char byte)
{
    const char *data = tow_op_data(op);
    REQUIRE(!honest || (data[0] == byte && data[tow_op_message(op)->size - 1] == byte));
}

static void reap(bool takes_too)
{
    for (slot *one = slots; one < slots + SLOTS; one++) {
        tow_status status = one->op ? tow_op_status(one->op) : TOW_PENDING;
        if (status == TOW_PENDING || (status == TOW_OK && one->kind == TAKE && !takes_too))
            continue;
        REQUIRE(!*tow_op_error(one->op) == (status == TOW_OK));
        if (status == TOW_OK && one->kind == CALL)
            check_bytes(one->op, one->byte);
        free(one->buffer);
        tow_op_release(one->op);
        *one = (slot){0};
    }
}

static void answer(slot *into, tow_op *call, input *in)
{
    const tow_message *message = tow_op_message(call);
    unsigned choice = choose(in, 4);
    check_bytes(call, *(char *)(message->size ? tow_op_data(call) : ""));
    if (choice == 3) {
        tow_call_refuse(call, "the input says so");
    } else if (choice == 2) {
        tow_call_abandoned(call, &into->op);
    } else {
        tow_buffer reply = fill(into, message->size ? *(char *)tow_op_data(call) : 0, in);
        if (tow_call_reply(call, &reply, 1, &into->op) == TOW_OK)
            return;
        free(into->buffer);
        into->buffer = NULL;
    }
}

/* The first slot from `start` on, going round, that is free or else that holds a taken call. */
static slot *find_slot(unsigned start, bool taken)
{
    for (unsigned i = 0; i < SLOTS; i++) {
        slot *one = &slots[(start + i) % SLOTS];
        if (taken ? one->op && one->kind == TAKE && tow_op_status(one->op) == TOW_OK : !one->op)
            return one;
    }
    return NULL;
}

static void act_as_program(tow_peer *peer, input *in)
{
    static char serial;
    tow_op_options options = {.size = sizeof options, .timeout = choose(in, 4) ? TOW_FOREVER : 100};
    const char *name = names[choose(in, 4) == 3];
    unsigned start = choose(in, SLOTS), choice = choose(in, 10);
    slot *one = find_slot(start, false), *taken = find_slot(start, true);
    if (!one || choice >= 8) {
        if (slots[start].op)
            tow_op_cancel(slots[start].op);
        reap(choice == 9);
        return;
    }
    one->kind = choice < 2 ? CALL : choice == 3 ? TAKE : OTHER;
    if (choice < 3) {
        tow_buffer request = fill(one, ++serial, in);
        REQUIRE((choice < 2 ? tow_peer_call : tow_peer_tell)(peer, name, choice, &request, 1,
                                                             &options, &one->op) == TOW_OK);
    } else if (choice == 3) {
        REQUIRE(tow_node_take_call(rig_node, name, &options, &one->op) == TOW_OK);
    } else if (choice == 7) {
        if (tow_node_serve(rig_node, name) != TOW_OK)
            tow_node_stop_serving(rig_node, name);
    } else if (taken) {
        answer(one, taken->op, in);
    }
}

static void connect_ends(void)
{
    static const tow_link_methods methods = {.send = send_frame,
                                             .expect = expect,
                                             .deliver = deliver,
                                             .stop = stop,
                                             .close = close_link};
    tow_engine_lock(&rig_node->engine);
    rig_node->cm.protocols[TOW_RPC_PROTOCOL] = tow_rpc_protocol();
    for (end *one = ends; one < ends + 2; one++) {
        *one = (end){.poller = {.poll = poll_link, .arm = cool}};
        tow_list_init(&one->inbox);
        tow_link_init(&one->link, &methods, &rig_node->engine, &one->poller);
    }
    for (end *one = ends; one < ends + 2; one++)
        one->peer = rig_add_peer(&one->link, one == ends);
    read_all();
    tow_engine_unlock(&rig_node->engine);
}

static void finish(void)
{
    const tow_rpc_node *rpc_node = rig_node->cm.protocol_states[TOW_RPC_PROTOCOL];
    tow_engine_lock(&rig_node->engine);
    tow_cm_close(&rig_node->cm, TOW_ABORT);
    tow_mailbox_close(&rig_node->mailbox);
    ends[0].clings = ends[1].clings = false;
    tow_engine_unlock(&rig_node->engine);
    wake();
    reap(true);
    reap(true); /* Releasing a take ends its watch. */
    for (slot *one = slots; one < slots + SLOTS; one++)
        REQUIRE(!one->op);
    REQUIRE(!rpc_node->call_queues.keys && !rpc_node->calls.keys && !rpc_node->requests.keys &&
            !rpc_node->left_behind);
    for (end *one = ends; one < ends + 2; one++)
        for (tow_list *entry; (entry = tow_list_pop(&one->inbox));)
            free(entry);
    rig_finish();
}

/* Once nothing is held up, a close in good order must end. */
static void require_progress(void)
{
    ends[0].full = ends[1].full = ends[0].clings = ends[1].clings = false;
    for (int round = 0; !ends[0].gone || !ends[1].gone; round++) {
        REQUIRE(round < 256);
        pass_all();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    input in = {bytes, size};
    honest = true;
    rig_start(&in);
    connect_ends();
    REQUIRE(tow_node_serve(rig_node, names[0]) == TOW_OK);
    while (in.left) {
        unsigned choice = choose(&in, 16);
        end *one = &ends[choice % 2];
        if (choice >= 14)
            rig_act(&in, one->peer);
        else if (choice >= 8)
            act_on_link(one, &in);
        else
            act_as_program(one->peer, &in);
        reap(false);
    }
    if (honest && (ends[0].peer->closed_here || ends[1].peer->closed_here))
        require_progress();
    finish();
    return 0;
}
