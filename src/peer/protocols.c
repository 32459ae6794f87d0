/* Passes the events of a peer, and of its node, to the protocols in tow_conn_manager's table. */
#include "peer/conn_manager.h"
#include "peer/peer.h"

enum { KINDS_PER_PROTOCOL = TOW_REGION_FRAMES - TOW_BULK_FRAMES };

static const tow_protocol *protocol_for(const tow_peer *peer, uint32_t kind)
{
    uint32_t number = (kind - TOW_MESSAGE_FRAMES) / KINDS_PER_PROTOCOL;
    return number < TOW_PROTOCOLS ? peer->cm->protocols[number] : NULL;
}

static const tow_protocol *in_use(const tow_peer *peer, unsigned number)
{
    static const tow_protocol idle;
    return peer->protocol_states[number] ? peer->cm->protocols[number] : &idle;
}

void tow_protocols_init(tow_peer *peer)
{
    for (unsigned i = 0; i < TOW_PROTOCOLS; i++)
        if (peer->cm->protocols[i] && peer->cm->protocols[i]->init)
            peer->cm->protocols[i]->init(peer);
}

void tow_protocols_start(tow_peer *peer)
{
    for (unsigned i = 0; i < TOW_PROTOCOLS; i++)
        if (in_use(peer, i)->start)
            in_use(peer, i)->start(peer);
}

TOW_NOINLINE void tow_protocols_frame(tow_peer *peer, const tow_frame *frame, const void *payload,
                                      size_t size)
{
    TOW_ASSERT_LOCKED(peer->engine);
    const tow_protocol *protocol = protocol_for(peer, frame->kind);
    if (protocol && peer->state != TOW_PEER_OPENING)
        protocol->frame(peer, frame, payload, size);
    else
        tow_peer_lose(peer, "it sent a frame of an unknown kind");
}

/* The protocols take turns to go first, so that none can keep the others off the link. */
void tow_protocols_room(tow_peer *peer)
{
    TOW_ASSERT_LOCKED(peer->engine);
    unsigned first = peer->turn++;
    for (unsigned i = 0; i < TOW_PROTOCOLS && peer->state < TOW_PEER_ENDING; i++) {
        const tow_protocol *protocol = in_use(peer, (first + i) % TOW_PROTOCOLS);
        if (protocol->room)
            protocol->room(peer);
    }
}

void tow_protocols_changed(tow_peer *peer)
{
    TOW_ASSERT_LOCKED(peer->engine);
    for (unsigned i = 0; i < TOW_PROTOCOLS; i++)
        if (in_use(peer, i)->changed)
            in_use(peer, i)->changed(peer);
}

bool tow_protocols_drained(const tow_peer *peer)
{
    for (unsigned i = 0; i < TOW_PROTOCOLS; i++)
        if (in_use(peer, i)->drained && !in_use(peer, i)->drained(peer))
            return false;
    return true;
}

bool tow_protocols_quiet(const tow_peer *peer)
{
    for (unsigned i = 0; i < TOW_PROTOCOLS; i++)
        if (in_use(peer, i)->quiet && !in_use(peer, i)->quiet(peer))
            return false;
    return true;
}

bool tow_protocols_hold(const tow_peer *peer)
{
    for (unsigned i = 0; i < TOW_PROTOCOLS; i++)
        if (in_use(peer, i)->holds && in_use(peer, i)->holds(peer))
            return true;
    return false;
}

void tow_protocols_free_peer(tow_peer *peer)
{
    for (unsigned i = 0; i < TOW_PROTOCOLS; i++)
        if (in_use(peer, i)->free_peer)
            in_use(peer, i)->free_peer(peer->protocol_states[i]);
}

tow_status tow_protocols_admit(tow_conn_manager *cm)
{
    tow_status status = TOW_OK;
    for (unsigned i = 0; i < TOW_PROTOCOLS && status == TOW_OK; i++)
        if (cm->protocol_states[i] && cm->protocols[i]->admit)
            status = cm->protocols[i]->admit(cm);
    return status;
}

void tow_protocols_close(tow_conn_manager *cm)
{
    for (unsigned i = 0; i < TOW_PROTOCOLS; i++)
        if (cm->protocol_states[i] && cm->protocols[i]->close)
            cm->protocols[i]->close(cm);
}

void tow_protocols_free(tow_conn_manager *cm)
{
    for (unsigned i = 0; i < TOW_PROTOCOLS; i++)
        if (cm->protocol_states[i] && cm->protocols[i]->free)
            cm->protocols[i]->free(cm);
}
