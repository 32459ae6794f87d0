/* Joins messages to peers, and serves what concerns a whole node. */
#include "message/state.h"

static void init_msg_peer(tow_peer *peer)
{
    tow_msg_peer *msg_peer = (tow_msg_peer *)peer;
    msg_peer->mailbox = tow_mailbox_of(peer->cm);
    msg_peer->any_source = &msg_peer->mailbox->any_source;
    tow_inboxes_init(msg_peer->inboxes);
    tow_bulk_peer_init(&msg_peer->bulk, peer, tow_pull_on_withdrawn);
    tow_list *lists[] = {&msg_peer->queue,        &msg_peer->offered, &msg_peer->flushes,
                         &msg_peer->masked_pulls, &msg_peer->starved, &msg_peer->restricted,
                         &msg_peer->departed,     &msg_peer->pulls};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
}

static void start(tow_peer *peer)
{
    tow_credit_start((tow_msg_peer *)peer);
}

TOW_HOT static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload,
                             size_t size)
{
    tow_msg_peer *msg_peer = (tow_msg_peer *)peer;
    switch (frame->arg < TOW_SPACES ? frame->kind : 0) {
    case TOW_FRAME_EAGER:
    case TOW_FRAME_RTS:
        tow_recv_on_message(msg_peer, frame, payload, size);
        break;
    case TOW_FRAME_TERMS:
    case TOW_FRAME_CREDIT:
        msg_peer->eager_max = TOW_MIN(frame->tag, TOW_PAYLOAD_MAX);
        msg_peer->medium_max = TOW_MIN(frame->id, peer->link->payload_max);
        msg_peer->credit += frame->size;
        tow_send_pump(msg_peer);
        break;
    case TOW_FRAME_FLUSHED:
        tow_send_on_flushed(msg_peer, frame->id);
        break;
    case TOW_FRAME_FLUSH:
        tow_ack_now(peer);
        tow_msg_peer_say(msg_peer, TOW_FRAME_FLUSHED, frame->id);
        break;
    default:
        tow_peer_lose(peer, "it sent a frame of an unknown kind");
    }
}

static void on_room(tow_peer *peer)
{
    tow_send_pump((tow_msg_peer *)peer);
}

static void on_change(tow_peer *peer)
{
    tow_msg_peer *msg_peer = (tow_msg_peer *)peer;
    if (peer->state == TOW_PEER_GONE && peer->link)
        TOW_MSG_STAT_ADD(msg_peer, single_copy_bytes, peer->link->single_copy_bytes);
    tow_recv_on_change(msg_peer);
    tow_send_on_change(msg_peer);
}

static bool drained(const tow_peer *peer)
{
    return tow_send_drained((const tow_msg_peer *)peer);
}

static bool quiet(const tow_peer *peer)
{
    return tow_list_empty(&((const tow_msg_peer *)peer)->flushes);
}

static bool holds(const tow_peer *peer)
{
    return ((const tow_msg_peer *)peer)->stats.unexpected_messages;
}

static void each_index(tow_mailbox *mailbox, void (*apply)(tow_index *))
{
    apply(&mailbox->receives);
    apply(&mailbox->unexpected_msgs);
    apply(&mailbox->offers);
    apply(&mailbox->pulls);
}

tow_status tow_mailbox_init(tow_mailbox *mailbox, tow_engine *engine, const tow_config *config,
                            void (*emptied)(tow_conn_manager *))
{
    static const tow_service service = {sizeof(tow_msg_peer),
                                        init_msg_peer,
                                        start,
                                        on_frame,
                                        on_room,
                                        on_change,
                                        drained,
                                        quiet,
                                        holds,
                                        tow_leftovers_admit};
    *mailbox = (tow_mailbox){0};
    tow_any_source_init(&mailbox->any_source);
    tow_list_init(&mailbox->starved);
    tow_list_init(&mailbox->restricted);
    tow_list_init(&mailbox->departed);
    tow_list_init(&mailbox->h2d_copies);
    each_index(mailbox, tow_index_init);
    tow_credit_init(mailbox, config->unexpected_limit);
    tow_status status = tow_cm_init(&mailbox->cm, engine, config, &service, emptied);
    mailbox->cm.protocols[TOW_BULK_PROTOCOL] = tow_bulk_protocol();
    mailbox->cm.protocols[TOW_GPU_PROTOCOL] = tow_gpu_pipeline_protocol();
    return status;
}

void tow_mailbox_free(tow_mailbox *mailbox)
{
    tow_protocols_free(&mailbox->cm);
    each_index(mailbox, tow_index_free);
    tow_pool_free(&mailbox->small_unexpected_msgs);
}

void tow_mailbox_close(tow_mailbox *mailbox, uint64_t flags)
{
    tow_cm_close(&mailbox->cm, flags);
    tow_recv_close(mailbox);
    tow_h2d_copies_close(mailbox);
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
    TOW_LIST_EACH (entry, &mailbox->cm.peers)
        stats.single_copy_bytes +=
            TOW_CONTAINER_OF(entry, tow_peer, member)->link->single_copy_bytes;
    list_stats(&stats, counters);
}

size_t tow_peer_stats(tow_peer *peer, tow_counter *counters, size_t capacity)
{
    tow_counter all[TOW_MSG_COUNTERS];
    if (tow_engine_enter(peer->engine) != TOW_OK)
        return 0;
    tow_msg_stats stats = ((tow_msg_peer *)peer)->stats;
    if (peer->link)
        stats.single_copy_bytes = peer->link->single_copy_bytes;
    tow_engine_unlock(peer->engine);
    list_stats(&stats, all);
    for (size_t i = 0; i < TOW_MIN(capacity, TOW_COUNT(all)); i++)
        counters[i] = all[i];
    return TOW_COUNT(all);
}
