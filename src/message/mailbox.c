/* Joins messages to peers, and serves what concerns a whole node. */
#include "bulk/gpu/gpu_node.h"
#include "message/credit.h"
#include "message/leftovers.h"
#include "message/match.h"
#include "message/pull.h"
#include "message/recv.h"
#include "message/send.h"
#include "message/state.h"

static void init_msg_peer(tow_peer *peer)
{
    tow_msg_peer *msg_peer = tow_msg_peer_of(peer);
    peer->protocol_states[TOW_MESSAGE_PROTOCOL] = msg_peer;
    msg_peer->mailbox = tow_mailbox_of(peer->cm);
    msg_peer->any_source = &msg_peer->mailbox->any_source;
    tow_inboxes_init(msg_peer->inboxes);
    tow_bulk_peer_init(&msg_peer->bulk, peer, tow_pull_on_withdrawn);
    tow_list *lists[] = {&msg_peer->out.queue,    &msg_peer->out.offered, &msg_peer->out.flushes,
                         &msg_peer->masked_pulls, &msg_peer->starved,     &msg_peer->restricted,
                         &msg_peer->departed,     &msg_peer->pulls};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
}

static void start(tow_peer *peer)
{
    tow_credit_start(tow_msg_peer_of(peer));
}

TOW_HOT static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload,
                             size_t size)
{
    tow_msg_peer *msg_peer = tow_msg_peer_of(peer);
    switch (frame->kind) {
    case TOW_FRAME_EAGER:
    case TOW_FRAME_RTS:
        if (frame->rts.space < TOW_SPACES)
            tow_recv_on_message(msg_peer, frame, payload, size);
        else
            tow_peer_lose(peer, "it sent a message in an unknown tag space");
        break;
    case TOW_FRAME_TERMS:
    case TOW_FRAME_CREDIT:
        /* It never falls, since a queued send may be fetching its bytes from a GPU. */
        if (frame->credit.eager_max > msg_peer->out.eager_max)
            msg_peer->out.eager_max = TOW_MIN(frame->credit.eager_max, TOW_PAYLOAD_MAX);
        msg_peer->out.medium_max = TOW_MIN(frame->credit.medium_max, peer->link->payload_max);
        msg_peer->out.credit += frame->credit.amount;
        tow_send_pump(msg_peer);
        break;
    case TOW_FRAME_FLUSHED:
        tow_send_on_flushed(msg_peer, frame->flush.id);
        break;
    case TOW_FRAME_FLUSH:
        tow_ack_now(peer);
        tow_msg_peer_say_flush(msg_peer, TOW_FRAME_FLUSHED, frame->flush.id);
        break;
    default:
        tow_peer_lose(peer, "it sent a frame of an unknown kind");
    }
}

static void on_room(tow_peer *peer)
{
    tow_send_pump(tow_msg_peer_of(peer));
}

static void on_change(tow_peer *peer)
{
    tow_msg_peer *msg_peer = tow_msg_peer_of(peer);
    if (peer->state == TOW_PEER_GONE && peer->link)
        TOW_MSG_STAT_ADD(msg_peer, single_copy_bytes, peer->link->single_copy_bytes);
    tow_recv_on_change(msg_peer);
    tow_send_on_change(msg_peer);
}

static bool drained(const tow_peer *peer)
{
    return tow_send_drained(tow_msg_peer_of(peer));
}

static bool quiet(const tow_peer *peer)
{
    return tow_list_empty(&tow_msg_peer_of(peer)->out.flushes);
}

static bool holds(const tow_peer *peer)
{
    return tow_msg_peer_of(peer)->stats.unexpected_messages;
}

static void each_index(tow_mailbox *mailbox, void (*apply)(tow_index *))
{
    apply(&mailbox->receives);
    apply(&mailbox->unexpected_msgs);
    apply(&mailbox->offers);
    apply(&mailbox->pulls);
}

static void free_mailbox(tow_conn_manager *cm)
{
    tow_mailbox *mailbox = tow_mailbox_of(cm);
    each_index(mailbox, tow_index_free);
    tow_pool_free(&mailbox->small_unexpected_msgs);
}

void tow_mailbox_init(tow_mailbox *mailbox, tow_conn_manager *cm)
{
    static const tow_protocol protocol = {.init = init_msg_peer,
                                          .start = start,
                                          .frame = on_frame,
                                          .room = on_room,
                                          .changed = on_change,
                                          .drained = drained,
                                          .quiet = quiet,
                                          .holds = holds,
                                          .admit = tow_leftovers_admit,
                                          .free = free_mailbox};
    *mailbox = (tow_mailbox){.cm = cm, .engine = cm->engine};
    tow_any_source_init(&mailbox->any_source);
    tow_list_init(&mailbox->starved);
    tow_list_init(&mailbox->restricted);
    tow_list_init(&mailbox->departed);
    each_index(mailbox, tow_index_init);
    tow_credit_init(mailbox, cm->config->unexpected_limit);
    cm->peer_size = sizeof(tow_msg_peer);
    cm->protocols[TOW_MESSAGE_PROTOCOL] = &protocol;
    cm->protocol_states[TOW_MESSAGE_PROTOCOL] = mailbox;
    cm->protocols[TOW_BULK_PROTOCOL] = tow_bulk_protocol();
}

void tow_mailbox_close(tow_mailbox *mailbox)
{
    tow_recv_close(mailbox);
    tow_h2d_copies_close(mailbox->cm);
}

static void list_stats(const tow_msg_stats *stats, tow_counter counters[TOW_MSG_COUNTERS])
{
#define COUNTER(name)                                                                              \
    {                                                                                              \
        #name, stats->name                                                                         \
    }
    const tow_counter all[TOW_MSG_COUNTERS] = {
        COUNTER(messages_sent),    COUNTER(bytes_sent),        COUNTER(messages_received),
        COUNTER(bytes_received),   COUNTER(single_copy_bytes), COUNTER(unexpected_messages),
        COUNTER(unexpected_bytes), COUNTER(posted_receives),   COUNTER(queued_sends)};
#undef COUNTER
    memcpy(counters, all, sizeof all);
}

void tow_mailbox_count(const tow_mailbox *mailbox, tow_counter counters[TOW_MSG_COUNTERS])
{
    tow_msg_stats stats = mailbox->stats;
    TOW_LIST_EACH (entry, &mailbox->cm->peers)
        stats.single_copy_bytes +=
            TOW_CONTAINER_OF(entry, tow_peer, member)->link->single_copy_bytes;
    list_stats(&stats, counters);
}

void tow_mailbox_count_peer(const tow_peer *peer, tow_counter counters[TOW_MSG_COUNTERS])
{
    tow_msg_stats stats = tow_msg_peer_of(peer)->stats;
    if (peer->link)
        stats.single_copy_bytes = peer->link->single_copy_bytes;
    list_stats(&stats, counters);
}

size_t tow_peer_stats(tow_peer *peer, tow_counter *counters, size_t capacity)
{
    tow_counter all[TOW_MSG_COUNTERS];
    if (tow_engine_enter(peer->engine) != TOW_OK)
        return 0;
    tow_mailbox_count_peer(peer, all);
    tow_engine_unlock(peer->engine);
    for (size_t i = 0; i < TOW_MIN(capacity, TOW_COUNT(all)); i++)
        counters[i] = all[i];
    return TOW_COUNT(all);
}
