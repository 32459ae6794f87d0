/* Losses that the program has yet to be told of. loss.c has the rules. */
#ifndef TOW_PEER_LOSS_H
#define TOW_PEER_LOSS_H

#include "link/link.h"

typedef struct tow_conn_manager tow_conn_manager;

/* What a peer has gone without, and whether the program knows. */
typedef struct tow_loss {
    bool unacknowledged; /* A send or a tell that had succeeded is not known to have arrived. */
    bool send_failed;    /* A send has failed because the peer went. */
    bool interrupted;    /* It went while our close waited for a transfer. */
    bool aborted;        /* The program has given up what the peer may lack. */
    bool group_closed;   /* It is a rank of a group that no longer reports it. */
    bool dismissed;      /* The node has nothing more to report of it. */
    size_t told;         /* Ops that have told the program of the loss. */
    tow_list link;       /* In its node's tow_losses, with a reference. */
} tow_loss;

/* The losses of a node. */
typedef struct tow_losses {
    tow_list peers; /* Oldest first. */
    size_t count;
    size_t unlisted; /* Those that came past TOW_LOSSES_MAX. */
} tow_losses;

void tow_loss_progress(tow_peer *peer);         /* Lists or prints its loss, if that is due. */
void tow_loss_dismiss(tow_peer *peer);          /* The node is not to report it. */
void tow_loss_tell(tow_peer *peer, tow_op *op); /* The op is about to fail for the peer's loss. */
void tow_loss_fail(tow_peer *peer, tow_op *op); /* Fails it with the peer's `close_status`. */
void tow_losses_dismiss(tow_conn_manager *cm);
void tow_losses_print(tow_conn_manager *cm);

/* Ends the op with the oldest loss, or else with TOW_OK. It disposes with tow_op_drop_peer(). */
void tow_losses_report(tow_conn_manager *cm, tow_op *op);

#endif
