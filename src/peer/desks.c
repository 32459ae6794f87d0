/* Shares a peer's events out among its service and its desks. */
#include "peer/peer.h"

enum { KINDS_PER_DESK = TOW_CALL_FRAMES - TOW_REGION_FRAMES };

static const tow_desk *desk_for(const tow_peer *peer, uint32_t kind)
{
    uint32_t number = (kind - TOW_REGION_FRAMES) / KINDS_PER_DESK;
    return number < TOW_DESKS ? peer->roster->desks[number] : NULL;
}

static const tow_desk *in_use(const tow_peer *peer, unsigned number)
{
    static const tow_desk idle;
    return peer->desk_states[number] ? peer->roster->desks[number] : &idle;
}

TOW_APART void tow_desks_frame(tow_peer *peer, const tow_frame *frame, const void *payload,
                               size_t size)
{
    const tow_desk *desk = desk_for(peer, frame->kind);
    if (desk && peer->state != TOW_PEER_OPENING)
        desk->frame(peer, frame, payload, size);
    else
        tow_peer_lose(peer, "it sent a frame of an unknown kind");
}

/* They take turns to go first, so that none can keep the others off the link. */
void tow_desks_room(tow_peer *peer)
{
    unsigned first = peer->turn++;
    for (unsigned i = 0; i <= TOW_DESKS && peer->state < TOW_PEER_ENDING; i++) {
        unsigned number = (first + i) % (TOW_DESKS + 1);
        void (*room)(tow_peer *) =
            number == TOW_DESKS ? peer->roster->service->room : in_use(peer, number)->room;
        if (room)
            room(peer);
    }
}

void tow_desks_moved(tow_peer *peer, tow_transfer *transfer)
{
    if (transfer->layer == TOW_MESSAGE_FRAMES)
        peer->roster->service->moved(peer, transfer);
    else
        desk_for(peer, transfer->layer)->moved(peer, transfer);
}

void tow_desks_changed(tow_peer *peer)
{
    peer->roster->service->changed(peer);
    for (unsigned i = 0; i < TOW_DESKS; i++)
        if (in_use(peer, i)->changed)
            in_use(peer, i)->changed(peer);
}

bool tow_desks_drained(const tow_peer *peer)
{
    for (unsigned i = 0; i < TOW_DESKS; i++)
        if (in_use(peer, i)->drained && !in_use(peer, i)->drained(peer))
            return false;
    return peer->roster->service->drained(peer);
}

bool tow_desks_quiet(const tow_peer *peer)
{
    for (unsigned i = 0; i < TOW_DESKS; i++)
        if (in_use(peer, i)->quiet && !in_use(peer, i)->quiet(peer))
            return false;
    return peer->roster->service->quiet(peer);
}

void tow_desks_close(tow_roster *roster)
{
    for (unsigned i = 0; i < TOW_DESKS; i++)
        if (roster->desk_states[i] && roster->desks[i]->close)
            roster->desks[i]->close(roster);
}

void tow_desks_free(tow_roster *roster)
{
    for (unsigned i = 0; i < TOW_DESKS; i++)
        if (roster->desk_states[i] && roster->desks[i]->free)
            roster->desks[i]->free(roster);
}
