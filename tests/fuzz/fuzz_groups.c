/* Any frames of a group, between any ops of one of its four ranks.
 *
 * That rank's two neighbours in recursive doubling are stand-in links. They echo its frames when
 * the input says, which is enough to end a collective. Every other connect stays pending until the
 * input fails it, so the children of a split or shrink fail to form, and need an agreement. */
#include "collective/agree.h"
#include "collective/revoke.h"
#include "message/state.h"
#include "rig.h"

enum { RANKS = 4, OPS = 4, ECHOES = 8, ECHO_MAX = sizeof(tow_revoke_info) };

typedef struct echo {
    tow_frame frame;
    size_t size;
    char payload[ECHO_MAX];
} echo;

typedef struct fake {
    tow_link link;
    tow_poller poller;
    size_t sent, echoed;
    echo echoes[ECHOES];
} fake;

static tow_list connects;
static tow_op *ops[OPS];

tow_op *__wrap_tow_cm_connect(tow_conn_manager *cm, const tow_host_port *target,
                              const tow_address *address, const tow_conn_private_data *private_data,
                              const tow_op_settings *settings)
{
    static const tow_op_kind kind = {.name = "connect", .stop = tow_listed_stop};
    (void)target, (void)address, (void)private_data;
    tow_op *op = tow_op_begin(cm->engine, &kind, settings);
    tow_listed_add(&connects, op);
    return op;
}

tow_peer *__wrap_tow_connect_opening_peer(const tow_op *op)
{
    (void)op;
    return NULL;
}

bool __wrap_tow_connect_found_nobody(const tow_op *op)
{
    return op->status == TOW_CONNECT_ERROR;
}

tow_status __wrap_tow_address_decode(const void *bytes, size_t size, tow_address *address)
{
    (void)bytes, (void)size;
    memset(address, 0, sizeof *address);
    return TOW_OK;
}

static bool send_frame(tow_link *link, const tow_frame *frame, const tow_span *payload)
{
    fake *one = (fake *)link;
    REQUIRE(!link->closing && payload->size <= ECHO_MAX);
    bool echoes = frame->kind == TOW_FRAME_EAGER || frame->kind >= TOW_GROUP_FRAMES;
    if (echoes && one->sent - one->echoed < ECHOES) {
        echo *next = &one->echoes[one->sent++ % ECHOES];
        next->frame = *frame;
        next->size = payload->size;
        tow_span_read(payload, 0, next->payload, payload->size);
    }
    return true;
}

static void close_link(tow_link *link)
{
    link->closing = true;
    tow_poller_disarm(link->engine, link->poller);
}

static unsigned poll_link(tow_poller *poller)
{
    tow_link *link = &TOW_CONTAINER_OF(poller, fake, poller)->link;
    tow_link_report(link);
    if (!link->closing)
        return TOW_IDLE;
    link->events->closed(link->user);
    tow_link_free(link);
    tow_poller_remove(poller);
    return TOW_WORKED;
}

static bool arm(tow_poller *poller)
{
    (void)poller;
    return true;
}

static void attach(fake *one, const tow_group *group, int rank)
{
    static const tow_link_methods methods = {.send = send_frame, .close = close_link};
    *one = (fake){.poller = {.poll = poll_link, .arm = arm}};
    tow_link_init(&one->link, &methods, group->engine, &one->poller);
    rig_add_peer(&one->link, true);
    tow_frame open = {.open = {TOW_FRAME_OPEN, .detail = (uint64_t)rank * TOW_TRAFFIC_CLASSES,
                               .key = tow_group_acceptor_key(group, group->nonce), .hidden = 1}};
    tow_link_dispatch(&one->link, &opening_frames[0], NULL, 0);
    tow_link_dispatch(&one->link, &open, NULL, 0);
}

static void send_echo(fake *one)
{
    if (one->echoed == one->sent || !tow_link_usable(&one->link))
        return;
    echo oldest = one->echoes[one->echoed++ % ECHOES];
    tow_link_dispatch(&one->link, &oldest.frame, oldest.payload, oldest.size);
}

/* The payload is an allocation of its own, for the sanitizer to guard. */
static void send_any_frame(fake *one, input *in)
{
    static const size_t sizes[] = {0, 1, 9, 32, 200, sizeof(tow_revoke_info)};
    tow_frame frame = {.kind = TOW_GROUP_FRAMES + choose(in, 10)};
    frame.word = (uint32_t)take_number(in);
    frame.words[0] = take_number(in);
    frame.words[1] = take_number(in);
    frame.words[2] = choose(in, 2) ? choose(in, 24) : take_number(in);
    size_t size = sizes[choose(in, TOW_COUNT(sizes))];
    char *payload = malloc(size + !size);
    memset(payload, (int)choose(in, 256), size);
    size_t varied = choose(in, 10);
    take_bytes(in, payload, TOW_MIN(size, varied));
    tow_link_dispatch(&one->link, &frame, payload, size);
    free(payload);
}

static void act_remotely(fake *one, input *in)
{
    static const tow_status failures[] = {TOW_CONNECT_ERROR, TOW_TIMEOUT, TOW_AUTH_ERROR};
    tow_engine *engine = &rig_node->engine;
    unsigned choice = choose(in, 16);
    bool usable = tow_link_usable(&one->link);
    tow_engine_lock(engine);
    tow_timer *timer = engine->timers;
    if (choice < 4) {
        send_echo(one);
    } else if (choice < 6 && timer) {
        tow_timer_stop(engine, timer);
        timer->fire(timer);
    } else if (choice < 8 && !tow_list_empty(&connects)) {
        tow_op_fail(tow_listed_pop(&connects), failures[choose(in, 3)], "the input says so");
    } else if (choice == 8 && usable) {
        tow_peer_lose(one->link.user, "the input says so");
    } else if (choice == 9 && usable) {
        tow_link_dispatch(&one->link, &(tow_frame){.kind = TOW_FRAME_BYE}, NULL, 0);
    } else if (usable) {
        send_any_frame(one, in);
    }
    tow_engine_unlock(engine);
}

static void start(tow_group *group, input *in, tow_op **op)
{
    static int64_t numbers[OPS];
    tow_buffer buffer = tow_host_buffer(&numbers[op - ops], sizeof *numbers);
    tow_collective_options options = TOW_COLLECTIVE_OPTIONS_INIT;
    options.tag = choose(in, 2);
    options.no_quorum = choose(in, 2);
    options.timeout = choose(in, 2) ? TOW_FOREVER : 100;
    unsigned choice = choose(in, 5);
    if (choice == 0)
        tow_group_allreduce(group, buffer, buffer, TOW_INT64, TOW_SUM, &options, op);
    else if (choice == 1)
        tow_group_split(group, (int)choose(in, 3) - 1, 0, &options, op);
    else if (choice == 2)
        tow_group_shrink(group, &options, op);
    else if (choice == 3)
        tow_group_recv(group, &buffer, 1, TOW_ANY_RANK, &options, op);
    else
        tow_group_close(group, NULL, op);
}

static void release(tow_op **op)
{
    REQUIRE(tow_op_status(*op) != TOW_PENDING);
    REQUIRE(!*tow_op_error(*op) == (tow_op_status(*op) == TOW_OK));
    const tow_group *child = tow_op_group(*op);
    REQUIRE(!child || (child->rank < child->size && child->size <= RANKS));
    tow_op_release(*op);
    *op = NULL;
}

static void act_locally(tow_group *group, input *in)
{
    tow_op **op = &ops[choose(in, OPS)];
    if (!*op && group->formed)
        start(group, in, op);
    else if (*op && tow_op_status(*op) == TOW_PENDING)
        tow_op_cancel(*op);
    else if (*op)
        release(op);
}

/* Frames may come before the group has its ranks. */
static tow_group *form(fake links[2], input *in)
{
    tow_engine *engine = &rig_node->engine;
    tow_address_table *table = calloc(1, sizeof *table + RANKS * sizeof(tow_rank_info));
    int rank = (int)choose(in, RANKS);
    tow_engine_lock(engine);
    tow_group *group = tow_group_new(&rig_node->mailbox, 0, 1, RANKS, TOW_NEVER);
    for (int i = 0; i < 2; i++)
        attach(&links[i], group, rank ^ (1 + i));
    if (choose(in, 8) == 7)
        send_any_frame(links, in);
    for (int i = 0; i < RANKS; i++)
        group->members[i].rank_info = &table->rank_infos[i];
    ops[0] = tow_group_set_ranks(group, table, rank, RANKS, TOW_NEVER);
    tow_engine_unlock(engine);
    for (int i = 0; i < 2; i++) {
        rig_drive();
        tow_engine_lock(engine);
        send_echo(&links[i]);
        tow_engine_unlock(engine);
    }
    rig_drive();
    return group;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static fake links[2];
    input in = {bytes, size};
    rig_start(&in);
    tow_conn_manager *cm = &rig_node->cm;
    cm->protocols[TOW_GROUP_PROTOCOL] = tow_group_protocol();
    tow_list_init(&connects);
    tow_group *group = form(links, &in);
    while (in.left) {
        unsigned choice = choose(&in, 6);
        if (choice % 3)
            act_remotely(&links[choice % 3 - 1], &in);
        else
            act_locally(group, &in);
        if (choice < 3)
            rig_drive();
    }
    tow_engine_lock(cm->engine);
    tow_cm_close(&rig_node->cm, TOW_ABORT);
    tow_mailbox_close(&rig_node->mailbox);
    tow_engine_unlock(cm->engine);
    rig_drive();
    for (tow_op **op = ops; op < ops + OPS; op++)
        if (*op)
            release(op);
    tow_group_release(group);
    rig_finish();
    return 0;
}
