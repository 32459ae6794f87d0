/* Joins messages to peers, and serves what concerns a whole node. */
#include "message/state.h"

static void init_channel(tow_peer *peer)
{
    tow_channel *channel = (tow_channel *)peer;
    channel->mailbox = tow_mailbox_of(peer->roster);
    channel->commons = &channel->mailbox->commons;
    tow_inboxes_init(channel->inboxes);
    tow_list *lists[] = {&channel->queue,      &channel->offered, &channel->moving,
                         &channel->flushes,    &channel->claimed, &channel->starved,
                         &channel->restricted, &channel->departed};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
}

static void start(tow_peer *peer)
{
    tow_credit_start((tow_channel *)peer);
}

TOW_HOT static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload,
                             size_t size)
{
    tow_channel *channel = (tow_channel *)peer;
    switch (frame->channel < TOW_SPACES ? frame->kind : 0) {
    case TOW_FRAME_EAGER:
    case TOW_FRAME_OFFER:
        tow_recv_on_message(channel, frame, payload, size);
        break;
    case TOW_FRAME_TERMS:
    case TOW_FRAME_CREDIT:
        channel->eager_max = TOW_MIN(frame->tag, TOW_PAYLOAD_MAX);
        channel->credit += frame->size;
        tow_send_pump(channel);
        break;
    case TOW_FRAME_CLAIM:
    case TOW_FRAME_DONE:
    case TOW_FRAME_WITHDRAWN:
    case TOW_FRAME_FLUSHED:
        tow_send_on_frame(channel, frame, payload, size);
        break;
    case TOW_FRAME_WITHDRAW:
    case TOW_FRAME_GONE:
        tow_recv_on_withdrawal(channel, frame);
        break;
    case TOW_FRAME_FLUSH:
        tow_ack_now(peer);
        tow_channel_say(channel, TOW_FRAME_FLUSHED, frame->id);
        break;
    default:
        tow_peer_lose(peer, "it sent a frame of an unknown kind");
    }
}

static void on_room(tow_peer *peer)
{
    tow_send_pump((tow_channel *)peer);
}

static void on_moved(tow_peer *peer, tow_transfer *transfer)
{
    tow_load *load = TOW_OWNER(transfer, tow_load, transfer);
    if (load->inbound)
        tow_recv_on_moved((tow_channel *)peer, TOW_OWNER(load, tow_receive, load));
    else
        tow_send_on_moved((tow_channel *)peer, load);
}

static void on_change(tow_peer *peer)
{
    tow_channel *channel = (tow_channel *)peer;
    if (peer->state == TOW_PEER_GONE && peer->link)
        TOW_TALLY(channel, single_copy_bytes, peer->link->single_copy_bytes);
    tow_recv_on_change(channel);
    tow_send_on_change(channel);
}

static bool drained(const tow_peer *peer)
{
    return tow_send_drained((const tow_channel *)peer);
}

static bool quiet(const tow_peer *peer)
{
    const tow_channel *channel = (const tow_channel *)peer;
    return tow_list_empty(&channel->moving) && tow_list_empty(&channel->claimed) &&
           tow_list_empty(&channel->flushes);
}

static bool holds(const tow_peer *peer)
{
    return ((const tow_channel *)peer)->tally.unexpected_messages;
}

static void each_index(tow_mailbox *mailbox, void (*apply)(tow_index *))
{
    apply(&mailbox->receives);
    apply(&mailbox->arrivals);
    apply(&mailbox->offers);
    apply(&mailbox->sends);
    apply(&mailbox->claims);
}

tow_status tow_mailbox_init(tow_mailbox *mailbox, tow_engine *engine, const tow_config *config,
                            void (*emptied)(tow_roster *))
{
    static const tow_service service = {sizeof(tow_channel),
                                        init_channel,
                                        start,
                                        on_frame,
                                        on_room,
                                        on_moved,
                                        on_change,
                                        drained,
                                        quiet,
                                        holds,
                                        tow_leftovers_admit};
    *mailbox = (tow_mailbox){0};
    tow_commons_init(&mailbox->commons);
    tow_list_init(&mailbox->starved);
    tow_list_init(&mailbox->restricted);
    tow_list_init(&mailbox->departed);
    tow_list_init(&mailbox->landings);
    each_index(mailbox, tow_index_init);
    tow_credit_init(mailbox, config->unexpected_limit);
    tow_status status = tow_roster_init(&mailbox->roster, engine, config, &service, emptied);
    mailbox->roster.desks[TOW_FERRY_DESK] = tow_ferry_desk();
    return status;
}

void tow_mailbox_free(tow_mailbox *mailbox)
{
    tow_desks_free(&mailbox->roster);
    each_index(mailbox, tow_index_free);
    tow_pool_free(&mailbox->small_arrivals);
}

void tow_mailbox_close(tow_mailbox *mailbox, uint64_t flags)
{
    tow_roster_close(&mailbox->roster, flags);
    tow_recv_close(mailbox);
    tow_landings_close(mailbox);
}

static void list_tally(const tow_tally *tally, tow_counter counters[TOW_TALLY_COUNTERS])
{
#define COUNTER(name)                                                                              \
    {                                                                                              \
        #name, tally->name                                                                         \
    }
    const tow_counter all[TOW_TALLY_COUNTERS] = {
        COUNTER(messages_sent),    COUNTER(bytes_sent),        COUNTER(messages_received),
        COUNTER(bytes_received),   COUNTER(single_copy_bytes), COUNTER(unexpected_messages),
        COUNTER(unexpected_bytes), COUNTER(posted_receives),   COUNTER(queued_sends)};
#undef COUNTER
    memcpy(counters, all, sizeof all);
}

void tow_mailbox_count(const tow_mailbox *mailbox, tow_counter counters[TOW_TALLY_COUNTERS])
{
    tow_tally tally = mailbox->tally;
    TOW_LIST_EACH (entry, &mailbox->roster.peers)
        tally.single_copy_bytes += TOW_OWNER(entry, tow_peer, member)->link->single_copy_bytes;
    list_tally(&tally, counters);
}

size_t tow_peer_stats(tow_peer *peer, tow_counter *counters, size_t capacity)
{
    tow_counter all[TOW_TALLY_COUNTERS];
    if (tow_engine_enter(peer->engine) != TOW_OK)
        return 0;
    tow_tally tally = ((tow_channel *)peer)->tally;
    if (peer->link)
        tally.single_copy_bytes = peer->link->single_copy_bytes;
    tow_engine_unlock(peer->engine);
    list_tally(&tally, all);
    for (size_t i = 0; i < TOW_MIN(capacity, TOW_COUNT(all)); i++)
        counters[i] = all[i];
    return TOW_COUNT(all);
}
