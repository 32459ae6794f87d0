/* A node that reads and writes its own regions, over two stand-in links that are joined to each
 * other. The input decides when frames arrive, and how they are damaged on the way. */
#include "link/shm/state.h"
#include "region/lookup.h"
#include "rig.h"

enum { SLOTS = 4, MEMORY_MAX = 1 << 17, BLOCKS = 4 };

typedef struct packet {
    tow_list link;
    tow_frame frame;
    size_t size;
    char payload[];
} packet;

typedef struct wire {
    tow_link link;
    tow_poller poller;
    tow_peer *peer;
    tow_list sent;
    bool full, clings, gone;
} wire;

/* Memory is freed as soon as its op has ended, so AddressSanitizer sees any later touch. */
typedef struct slot {
    tow_op *op;
    tow_region *region;
    tow_remote *remote;
    char *memory;
    size_t size;
    bool guarded; /* A region that is read-only. */
} slot;

static wire wires[2];
static slot regions[SLOTS], accesses[SLOTS];

static void put(tow_link *link, const tow_frame *frame, const tow_span *span, size_t offset,
                size_t size)
{
    packet *made = malloc(sizeof *made + size);
    REQUIRE(made && !link->closing && size <= TOW_PAYLOAD_MAX);
    *made = (packet){.frame = *frame, .size = size};
    tow_span_read(span, offset, made->payload, size);
    tow_list_append(&((wire *)link)->sent, &made->link);
}

static bool send_frame(tow_link *link, const tow_frame *frame, const tow_span *payload)
{
    link->wants_room |= ((wire *)link)->full;
    if (!((wire *)link)->full)
        put(link, frame, payload, 0, payload->size);
    return !((wire *)link)->full;
}

static void expect(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor)
{
    tow_link_add_inbound(link, transfer);
    tow_buffer_descriptor_fill(descriptor, &transfer->span, transfer->size);
}

static void wake(tow_link *link)
{
    tow_poller_disarm(link->engine, link->poller);
}

static void deliver(tow_link *link, tow_transfer *transfer)
{
    REQUIRE(transfer->size <= transfer->span.size);
    wake(link);
}

static bool stop(tow_link *link, tow_transfer *transfer)
{
    return rig_stop(link, transfer, ((wire *)link)->clings);
}

static void close_link(tow_link *link)
{
    link->closing = true;
    wake(link);
}

static void push_data(tow_link *link)
{
    TOW_LIST_EACH (entry, &link->outbound) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        size_t size = TOW_MIN(transfer->size - transfer->done, TOW_PAYLOAD_MAX);
        tow_frame frame = {
            .data = {TOW_FRAME_DATA, .transfer = transfer->id, .offset = transfer->done}};
        put(link, &frame, &transfer->span, transfer->done, size);
        tow_link_sent(&link->outbound, transfer, size);
    }
}

static unsigned poll_link(tow_poller *poller)
{
    wire *one = TOW_CONTAINER_OF(poller, wire, poller);
    tow_link *link = &one->link;
    rig_touch_transfers(link);
    if (!one->clings)
        rig_let_go(link);
    tow_link_report(link);
    if (link->closing) {
        one->gone = true;
        link->events->closed(link->user);
        tow_link_free(link);
        tow_poller_remove(poller);
    } else if (!one->full) {
        push_data(link);
        if (link->wants_room) {
            link->wants_room = false;
            link->events->room(link->user);
        }
    }
    return TOW_IDLE;
}

static bool cool(tow_poller *poller)
{
    (void)poller;
    return true;
}

static void damage(packet *one, input *in)
{
    uint64_t *numbers[] = {&one->frame.words[0], &one->frame.words[1], &one->frame.words[2]};
    unsigned choice = choose(in, 7);
    uint64_t number = take_number(in);
    if (choice < 3)
        *numbers[choice] += number;
    else if (choice == 3)
        one->frame.kind = (choose(in, 2) ? TOW_BULK_FRAMES : TOW_REGION_FRAMES) + choose(in, 12);
    else if (choice == 4)
        one->frame.word += (uint32_t)number;
    else if (choice == 5)
        one->size -= TOW_MIN(one->size, number);
    else if (one->size >= sizeof number)
        memcpy(one->payload + choose(in, 8) % (one->size / sizeof number) * sizeof number, &number,
               sizeof number);
}

/* Passes one frame on: as it is, damaged, or twice. */
static void carry(size_t from, input *in)
{
    tow_link *to = &wires[!from].link;
    unsigned fate = in ? choose(in, 16) : 0;
    tow_engine_lock(&rig_node->engine);
    tow_list *entry = tow_list_pop(&wires[from].sent);
    packet *one = entry ? TOW_CONTAINER_OF(entry, packet, link) : NULL;
    if (one && fate >= 14)
        damage(one, in);
    for (int times = 1 + (fate == 13); one && times && !to->closing && !to->broken; times--)
        tow_link_dispatch(to, &one->frame, one->payload, one->size);
    for (size_t i = 0; i < 2; i++)
        if (!wires[i].gone)
            wake(&wires[i].link);
    tow_engine_unlock(&rig_node->engine);
    free(one);
}

static void reap(slot *one)
{
    if (!one->op || tow_op_status(one->op) == TOW_PENDING)
        return;
    if (tow_op_remote(one->op)) {
        tow_remote_release(one->remote);
        one->remote = tow_remote_retain(tow_op_remote(one->op));
    }
    for (size_t i = 0; one->guarded && i < one->size; i += 8)
        REQUIRE(one->memory[i] == 1);
    tow_op_release(one->op);
    tow_region_release(one->region);
    free(one->memory);
    *one = (slot){.remote = one->remote};
}

static size_t take_memory(slot *one, input *in, tow_buffer parts[2])
{
    one->size = take_number(in) % MEMORY_MAX;
    one->memory = malloc(one->size + !one->size);
    REQUIRE(one->memory);
    memset(one->memory, 2, one->size);
    size_t cut = take_number(in) % (one->size + 1);
    parts[0] = tow_host_buffer(one->memory + cut, one->size - cut);
    parts[1] = tow_host_buffer(one->memory, cut);
    return 2;
}

static void expose_or_close(slot *one, input *in)
{
    tow_buffer parts[2];
    if (one->region && !one->op)
        REQUIRE(tow_region_close(one->region, NULL, &one->op) == TOW_OK);
    if (one->region || rig_node->cm.closed)
        return;
    size_t count = take_memory(one, in, parts);
    one->guarded = choose(in, 4) == 3;
    memset(one->memory, 1, one->size);
    REQUIRE(tow_node_expose(rig_node, (char[]){(char)('a' + (one - regions)), 0}, parts, count,
                            !one->guarded, &one->region) == TOW_OK);
}

/* The handle then stands for its own regions and those of another, which may be itself. */
static void concatenate(slot *one, const slot *other)
{
    tow_remote *both[] = {one->remote, other->remote}, *made;
    if (!both[0] || !both[1] || both[0]->member_count + both[1]->member_count > BLOCKS ||
        tow_remote_concat(both, 2, &made) != TOW_OK)
        return;
    tow_remote_release(one->remote);
    one->remote = made;
}

static tow_status start_access(slot *one, input *in)
{
    unsigned choice = choose(in, 8);
    tow_op_options options = {sizeof options, choose(in, 4) ? TOW_FOREVER : 100, TOW_WAIT, 0};
    if (choice == 7 || !one->remote)
        return tow_peer_region(wires[choose(in, 2)].peer, (char[]){(char)('a' + choose(in, 2)), 0},
                               choose(in, 2) ? &options : NULL, &one->op);
    if (choice == 6)
        return tow_remote_fetch_add(one->remote, take_number(in), 1, &options, &one->op);
    tow_buffer parts[2];
    tow_block blocks[BLOCKS];
    size_t count = take_memory(one, in, parts);
    tow_access_options access = {sizeof access, .block_count = choose(in, BLOCKS + 1)};
    for (size_t i = 0; i < access.block_count; i++)
        blocks[i] = (tow_block){take_number(in), take_number(in), take_number(in)};
    access.blocks = access.block_count ? blocks : NULL;
    access.notify = choice > 3 ? "" : NULL;
    return (choice % 2 ? tow_remote_write : tow_remote_read)(one->remote, parts, count, &access,
                                                             &options, &one->op);
}

static void act(input *in)
{
    unsigned choice = choose(in, 16), which = choose(in, SLOTS);
    if (choice < 8)
        carry(choice % 2, in);
    else if (choice < 11 && !accesses[which].op)
        REQUIRE(start_access(&accesses[which], in) == TOW_OK);
    else if (choice == 11)
        expose_or_close(&regions[which], in);
    else if (choice == 12 && accesses[which].op)
        tow_op_cancel(accesses[which].op);
    else if (choice == 13)
        *(which < 2 ? &wires[which].full : &wires[which - 2].clings) ^= true;
    else if (choice == 14)
        rig_act(in, wires[which % 2].peer);
    else if (choice == 15)
        concatenate(&accesses[which], &accesses[choose(in, SLOTS)]);
    rig_drive();
    for (size_t i = 0; i < SLOTS; i++) {
        reap(&regions[i]);
        reap(&accesses[i]);
    }
}

/* There is no process 0, so nothing is mapped. */
static void open_any_key(const uint8_t *key, size_t size)
{
    static tow_half half;
    tow_shm_link local = {.theirs = &half, .identity.guard_page = 1};
    tow_window *window = tow_shm_windows.open(&local.link, 1, 100, (const char *)key, size);
    if (window)
        tow_shm_windows.close(window);
}

static void join_wires(void)
{
    static const tow_link_methods methods = {.send = send_frame,
                                             .expect = expect,
                                             .deliver = deliver,
                                             .stop = stop,
                                             .close = close_link};
    tow_engine_lock(&rig_node->engine);
    for (size_t i = 0; i < 2; i++) {
        wires[i] = (wire){.poller = {.poll = poll_link, .arm = cool}};
        tow_list_init(&wires[i].sent);
        tow_link_init(&wires[i].link, &methods, &rig_node->engine, &wires[i].poller);
        wires[i].peer = rig_add_peer(&wires[i].link, i);
    }
    tow_engine_unlock(&rig_node->engine);
    for (size_t i = 0; i < 2; i++)
        while (!tow_list_empty(&wires[i].sent))
            carry(i, NULL);
}

static void finish(void)
{
    tow_engine_lock(&rig_node->engine);
    tow_cm_close(&rig_node->cm, TOW_ABORT);
    tow_mailbox_close(&rig_node->mailbox);
    tow_engine_unlock(&rig_node->engine);
    rig_drive();
    for (size_t i = 0; i < SLOTS; i++) {
        expose_or_close(&regions[i], &(input){0});
        reap(&regions[i]);
        reap(&accesses[i]);
        REQUIRE(!regions[i].op && !accesses[i].op);
        tow_remote_release(accesses[i].remote);
        accesses[i].remote = NULL;
    }
    for (size_t i = 0; i < 2; i++)
        for (tow_list *entry; (entry = tow_list_pop(&wires[i].sent));)
            free(entry);
    rig_finish();
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    input in = {bytes, size};
    open_any_key(bytes, size);
    rig_start(&in);
    join_wires();
    while (in.left)
        act(&in);
    finish();
    return 0;
}
