/* Bulk data: the one rendezvous under messages, calls, regions and GPU transfers.
 *
 * The sender offers a buffer under an id. The layer above makes that id known in an opening frame
 * of its own, such as a message's RTS. The receiver pulls the bytes into its buffer:
 *
 *     sender                              receiver
 *     tow_bulk_offer()
 *       the layer's opening frame   ->
 *                                   <-    CTS      tow_bulk_pull()
 *       the link, or bulk/gpu/, moves the bytes in chunks
 *                                   <-    BULK_FIN
 *
 * So as not to idle until the CTS, a sender may follow the opening frame with a FIRST_CHUNK. The
 * receiver stores those bytes if it has pulled by then, and otherwise drops them. Its CTS says
 * whether a FIRST_CHUNK that is still to come will be stored, and the link then moves only the
 * rest.
 *
 * Either side can abandon a bulk. A receiver says so in its BULK_FIN, and may pull the same id
 * again at once. A sender has two ways. It can ask with WITHDRAW, and a receiver that agrees
 * answers WITHDRAWN. Or it can say ABORT, which needs no answer. It does that only while the
 * receiver cannot complete, so a bulk that has ended as TOW_BULK_CANCELLED was never received. The
 * exception is a bulk whose kind is `revocable`.
 *
 * A frame may arrive after its bulk has ended on this side. An unknown id is therefore no error.
 *
 * A bulk ends exactly once, and only when nothing can touch its buffer. No function here calls
 * `ended`: that comes from a frame, a timer, the link or a change of the peer. */
#ifndef TOW_BULK_BULK_H
#define TOW_BULK_BULK_H

#include "bulk/commit.h"
#include "peer/peer.h"

/* `frames` is the first frame kind of the layer that numbers it. An id is unique among the bulks
 * that move in one direction. */
#define TOW_BULK_ID(frames, number) ((uint64_t)(frames) << 56 | ((number) & TOW_BULK_NUMBER_MAX))
#define TOW_BULK_NUMBER_MAX (UINT64_MAX >> 8)

typedef enum tow_bulk_result {
    TOW_BULK_DONE,      /* The receiver has the bytes, or has discarded them. */
    TOW_BULK_CANCELLED, /* This side has abandoned it. */
    TOW_BULK_REFUSED,   /* The other side has. */
    TOW_BULK_LOST,      /* The peer has gone. */
} tow_bulk_result;

typedef struct tow_bulk tow_bulk;

typedef struct tow_bulk_kind {
    void (*ended)(tow_bulk *bulk, tow_bulk_result result);
    /* Optional, for a sender. It is called when the receiver abandons the bulk, which then stays on
     * offer and may be pulled again. Without it, the bulk ends as TOW_BULK_REFUSED. */
    void (*paused)(tow_bulk *bulk);
    /* Optional. Called in place of tow_bulk_abort() when a cancelled bulk has had its time, and
     * again if that abort has to be tried anew. */
    void (*overdue)(tow_bulk *bulk);
    /* Optional, for a receiver: the sender takes the bulk back. Unless it is `forced`, it goes on
     * if this returns false. */
    bool (*withdrawing)(tow_bulk *bulk, bool forced);
    /* Optional, for a receiver whose span is one piece of host memory. Gives NULL, or the place for
     * a tail on a GPU (bulk/gpu/tail.h), which holds NULL. */
    struct tow_gpu_tail **(*gpu_tail)(tow_bulk *bulk);
    /* The sender can abort at any time, and the receiver may then complete with zeros. The layer
     * must tell the receiver by other means whether the bytes are good. */
    bool revocable;
    bool host_only; /* Neither end may be in GPU memory. */
} tow_bulk_kind;

struct tow_bulk {
    tow_span span; /* The layer owns it. At least `size` bytes. */
    uint64_t size;
    bool started; /* Once an inbound bulk has its result: the sender had acted on the CTS. */
    /* The layer may set `retries` once the bulk has begun. Each retry doubles the time that
     * tow_bulk_cancel() gives the bulk to finish. */
    uint8_t retries;

    /* The rest belongs to bulk/. */
    bool inbound, abandoned;
    uint8_t state, result;
    uint8_t fault;     /* While it is uncommitted: the errno of a failed copy, or 0. */
    unsigned attempts; /* How many attempts may still touch the buffer. */
    struct tow_bulk_attempt *attempt; /* The one that has not been stopped, or NULL. */
    const tow_bulk_kind *kind;
    struct tow_bulk_peer *owner;
    tow_keyed by_id;
    tow_list member, waiting;
    uint64_t abort_at;
};

/* The caller has set `span` and `size`, which is not 0. */
void tow_bulk_offer(tow_peer *peer, tow_bulk *bulk, uint64_t id, const tow_bulk_kind *kind);
void tow_bulk_pull(tow_peer *peer, tow_bulk *bulk, uint64_t id, const tow_bulk_kind *kind);

/* May follow the opening frame and the offer at once. It does nothing where it would not pay. */
void tow_bulk_send_first_chunk(tow_bulk *bulk);

/* Tells the sender that its offer is not wanted. It counts as received. */
void tow_bulk_discard(tow_peer *peer, uint64_t id);

/* Abandons a bulk as soon as that can be done. Returns true if it has ended within the call, as
 * TOW_BULK_CANCELLED and with no call of `ended`. Otherwise it may yet end with any result. */
bool tow_bulk_abort(tow_bulk *bulk);

/* Handles a cancel or a timeout of the program's. A bulk that is only on offer sends WITHDRAW at
 * once. Any bulk gets 100 ms to end, after which `overdue` or else tow_bulk_abort() is called. */
void tow_bulk_cancel(tow_bulk *bulk);

/* Asks the receiver to give an outbound bulk up, which its `withdrawing` decides. */
void tow_bulk_withdraw(tow_bulk *bulk);

static inline uint64_t tow_bulk_id(const tow_bulk *bulk)
{
    return bulk->by_id.key;
}

/* Whether the receiver has asked for the bytes, or the bulk is about to end. */
bool tow_bulk_moving(const tow_bulk *bulk);

/* Whether its result is known, so that `ended` waits only for the buffer. */
bool tow_bulk_ending(const tow_bulk *bulk);

/* Whether that result is TOW_BULK_CANCELLED. */
bool tow_bulk_aborted(const tow_bulk *bulk);

/* A peer's state. It lies within the peer's allocation, so that no bulk can fail to start. */
typedef struct tow_bulk_peer {
    tow_peer *peer;
    /* The sender has taken back the offer of that id, which has not been pulled. */
    void (*withdrawn)(tow_peer *peer, uint64_t id);
    tow_index offers_and_pulls; /* By direction and id. */
    tow_list bulks, attempts;
    tow_list cancelled; /* Bulks, in the order of their `abort_at`. */
    tow_timer abort_timer;
    tow_list awaiting_fin, awaiting_abort; /* Bulks whose abort, or commit, has to wait. */
    tow_commits commits;
    uint64_t first_chunk_sent, first_chunk_seen; /* The id in the latest FIRST_CHUNK each way. */
    unsigned first_chunk_pause;                  /* How many more offers go without one. */
} tow_bulk_peer;

void tow_bulk_peer_init(tow_bulk_peer *state, tow_peer *peer,
                        void (*withdrawn)(tow_peer *peer, uint64_t id));
const tow_protocol *tow_bulk_protocol(void);

#endif
