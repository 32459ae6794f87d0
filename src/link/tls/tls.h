/* A TLS 1.3 stream on a non-blocking socket. Both sides prove a pre-shared key, and agree on
 * ephemeral keys for the traffic. There are no certificates.
 *
 * Once the handshake is done, one thread may read while another writes. Each direction's queries
 * are for whoever may read or write just then. */
#ifndef TOW_LINK_TLS_TLS_H
#define TOW_LINK_TLS_TLS_H

#include "core/config.h"

#include <sys/uio.h>

typedef struct tow_tls tow_tls;

typedef struct tow_tls_key {
    uint8_t bytes[32];
} tow_tls_key;

/* Loads OpenSSL, unless that is done. Any thread. Fails with TOW_UNSUPPORTED. */
tow_status tow_tls_load(const tow_config *config);

/* These two follow a tow_tls_load() that has succeeded. */
const char *tow_tls_version(void);

/* The socket stays the caller's. Both sides must give the same key and identity, a literal. */
tow_status tow_tls_create(int socket, bool client, const tow_tls_key *key, const char *identity,
                          tow_tls **tls);
void tow_tls_free(tow_tls *tls); /* Takes NULL too. */

/* The next three fail as recv() and send() do. Two values of errno are the stream's own: EPROTO for
 * a handshake that has failed, and EBADMSG for a record that is not as it was sent. */

/* Takes the handshake as far as it can go. Returns 1 once it is done. */
ssize_t tow_tls_handshake(tow_tls *tls);

/* Gives only bytes whose record has been verified. */
ssize_t tow_tls_read(tow_tls *tls, const struct iovec *vectors, size_t count);

/* Returns the bytes that it has encrypted, which cannot be taken back. The socket may not have
 * taken all their records: those leave first in the next call, which may have no bytes to add. */
ssize_t tow_tls_write(tow_tls *tls, const struct iovec *vectors, size_t count);

bool tow_tls_has_input(const tow_tls *tls);  /* A read may end though the socket has nothing. */
bool tow_tls_has_output(const tow_tls *tls); /* Records wait for room in the socket. */

/* Free a direction's buffer if it has grown. False if it is in use. */
bool tow_tls_trim_input(tow_tls *tls);
bool tow_tls_trim_output(tow_tls *tls);

const char *tow_tls_reason(const tow_tls *tls); /* Of an EPROTO. */

#endif
