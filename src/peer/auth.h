/* Who gets in, and who is trusted. Both sides of a handshake follow the same rules:
 *
 * 1. A peer that proves this node's token is trusted.
 * 2. So is the same user on shared memory, if neither side was given a token.
 * 3. A proof of the address's secret admits a peer, unless this node was given a token. That holds
 *    for the caller too, since the address may have come from a store that strangers can write to.
 * 4. With allow_anyone, every other peer is admitted. But where either side encrypts, the peer must
 *    have proved something, since the link's key is made from that. */
#ifndef TOW_PEER_AUTH_H
#define TOW_PEER_AUTH_H

#include "core/config.h"
#include "core/status.h"

/* What a side says of itself. These values travel in the handshake. */
enum {
    TOW_TOKEN_GIVEN = 1 << 0,
    TOW_TOKEN_FROM_FILE = 1 << 1,
    TOW_ALLOWS_ANYONE = 1 << 2,
    TOW_SEES_SAME_USER = 1 << 3,
    TOW_ENCRYPTS = 1 << 4, /* Never on a Unix socket. */
};

typedef enum tow_admission { TOW_DENIED, TOW_ADMITTED, TOW_TRUSTED } tow_admission;

/* It starts as zeros. */
typedef struct tow_auth {
    char file_token[TOW_TOKEN_MAX + 1];
    char why_none[TOW_TEXT_MAX];
    /* Of the last caller that had this node's address, and was refused for its token. */
    uint64_t refused_at;
    unsigned refused_policy;
} tow_auth;

/* Reads or makes the token file, if the node needs it and lacks it. That there can be none is no
 * failure. */
tow_status tow_auth_prepare(tow_auth *auth, const tow_config *config);

/* NULL if the node has none. */
const char *tow_auth_token(const tow_auth *auth, const tow_config *config);

unsigned tow_auth_policy(const tow_auth *auth, const tow_config *config, bool same_user);

/* What the side with the policy `ours` makes of the other. `proved` has TOW_HAS_TOKEN and
 * TOW_HAS_SECRET. */
tow_admission tow_auth_judge(unsigned ours, unsigned theirs, unsigned proved);

/* Fails with TOW_AUTH_ERROR: why this node and one with the policy `theirs` do not meet, and the
 * cure. The text names files, so it is not for the other side. */
tow_status tow_auth_explain(const tow_auth *auth, const tow_config *config, unsigned theirs);

/* For a wait, begun at `since`, that failed with `status` for want of a caller. If one that had the
 * address was refused meanwhile, it adds why to this thread's error, and gives TOW_AUTH_ERROR. */
tow_status tow_auth_blame(const tow_auth *auth, const tow_config *config, uint64_t since,
                          tow_status status);

#endif
