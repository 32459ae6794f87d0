/* An encrypted link: each socket has a TLS stream of its own, under the link's one key.
 *
 * A socket is `securing` until its TLS handshake is done. Meanwhile it sends nothing of the link's,
 * and frames wait in its buffer. The side that called is the client on every socket, so nothing
 * that a side sends can be reflected to it. */
#include "link/tcp/state.h"

#include <errno.h>

void tow_tcp_encrypt(tow_link *base, const tow_tls_key *key, bool client)
{
    tow_tcp_link *link = (tow_tcp_link *)base;
    base->encrypted = true;
    link->key = *key;
    link->tls_client = client;
}

tow_status tow_tcp_start_tls(tow_tcp_socket *socket)
{
    tow_tcp_link *link = socket->link;
    bool is_control = socket == &link->control;
    tow_status status = tow_tls_create(socket->source.fd, link->tls_client, &link->key,
                                       is_control ? "control" : "data", &socket->tls);
    if (status != TOW_OK)
        return status;
    socket->securing = socket->in.ready = true;
    return TOW_OK;
}

unsigned tow_tcp_secure_poll(tow_tcp_socket *socket)
{
    if (!socket->in.ready || !tow_link_usable(&socket->link->link))
        return TOW_IDLE;
    ssize_t result = tow_tls_handshake(socket->tls);
    if (result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR))
        tow_tcp_fail(socket, result ? errno : 0);
    socket->in.ready = result > 0;
    socket->securing = result <= 0;
    return result > 0 ? TOW_WORKED : TOW_IDLE;
}
