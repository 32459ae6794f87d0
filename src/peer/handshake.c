#include "peer/handshake.h"

#include "core/memfd.h"
#include "link/rdma/ports.h"
#include "link/rdma/setup.h"
#include "link/shm/shm.h"
#include "peer/conn_manager.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

tow_status tow_handshake_begin(tow_handshake *handshake, tow_conn_manager *cm, int socket,
                               bool local, void (*ready)(tow_source *), uint32_t events)
{
    memset(handshake, 0, offsetof(tow_handshake, message));
    handshake->cm = cm;
    handshake->source = (tow_source){socket, ready};
    handshake->local = local;
    handshake->segment = -1;
    handshake->our_policy =
        tow_auth_policy(&cm->auth, cm->config, local && tow_socket_is_same_user(socket));
    if (cm->config->encrypt && !local)
        handshake->our_policy |= TOW_ENCRYPTS;
    handshake->transcript = tow_transcript_begin(local);
    return tow_source_watch(cm->engine, &handshake->source, events);
}

void tow_handshake_end(tow_handshake *handshake)
{
    tow_source_stop(handshake->cm->engine, &handshake->source);
    tow_socket_close(&handshake->source.fd);
    tow_socket_close(&handshake->segment);
    if (handshake->link)
        handshake->link->methods->discard(handshake->link);
    handshake->link = NULL;
}

static void keep_descriptor(tow_handshake *handshake, int fd)
{
    handshake->segment_lost |= fd == TOW_FD_LOST;
    if (fd < 0)
        return;
    tow_socket_close(&handshake->segment);
    handshake->segment = fd;
}

tow_reading tow_handshake_read(tow_handshake *handshake)
{
    size_t missing;
    tow_reading reading;
    while ((reading = tow_handshake_msg_check(&handshake->message, handshake->filled, &missing)) ==
           TOW_READ_PART) {
        int fd;
        char *into = (char *)&handshake->message + handshake->filled;
        ssize_t count = tow_recv_with_fd(handshake->source.fd, into, missing, 0, &fd);
        if (count < 0 && (errno == EAGAIN || errno == EINTR))
            return TOW_READ_PART;
        if (count <= 0)
            return TOW_READ_ENDED;
        keep_descriptor(handshake, fd);
        handshake->filled += (size_t)count;
    }
    handshake->filled = 0;
    return reading;
}

bool tow_handshake_msg_send(int socket, const tow_handshake_header *head, const void *tail,
                            int segment)
{
    struct iovec parts[] = {{(void *)head, sizeof *head}, {(void *)tail, head->tail_size}};
    struct msghdr msg = {.msg_iov = parts, .msg_iovlen = TOW_COUNT(parts)};
    ssize_t sent = tow_send_with_fd(socket, msg, segment, 0);
    return sent == (ssize_t)(sizeof *head + head->tail_size);
}

unsigned tow_handshake_transports(const tow_conn_manager *cm, bool local)
{
    const tow_config *config = cm->config;
    if (local || !(config->transports & TOW_USE_TCP) || tow_rdma_is_usable(config))
        return config->transports;
    return config->transports & ~(unsigned)TOW_USE_RDMA;
}

static tow_status prepare_shm(tow_handshake *handshake, const tow_handshake_header *theirs)
{
    (void)theirs;
    tow_conn_manager *cm = handshake->cm;
    return tow_shm_prepare(cm->engine, cm->config, &handshake->segment, &handshake->link);
}

static tow_status prepare_tcp(tow_handshake *handshake, const tow_handshake_header *theirs)
{
    (void)theirs;
    tow_conn_manager *cm = handshake->cm;
    tow_interface_find(handshake->source.fd, &cm->interface);
    return tow_tcp_prepare(&cm->tcp, cm->interface.name, cm->interface.bandwidth, &handshake->link);
}

static tow_status prepare_rdma(tow_handshake *handshake, const tow_handshake_header *theirs)
{
    tow_link *fallback = handshake->link;
    tow_rdma_terms terms = {theirs->step == TOW_CHALLENGE, theirs->instance, theirs->peer_timeout};
    handshake->link = NULL;
    return tow_rdma_prepare(&handshake->cm->ucx, &terms, fallback, &handshake->link);
}

/* The kinds of link. Each that both sides allow is prepared in turn, and takes over the one before
 * it as its fallback. */
static const struct {
    unsigned transport;
    tow_status (*prepare)(tow_handshake *handshake, const tow_handshake_header *theirs);
} links[] = {{TOW_USE_SHM, prepare_shm}, {TOW_USE_TCP, prepare_tcp}, {TOW_USE_RDMA, prepare_rdma}};

tow_status tow_handshake_prepare(tow_handshake *handshake, const tow_handshake_header *theirs)
{
    tow_conn_manager *cm = handshake->cm;
    unsigned common = tow_handshake_transports(cm, handshake->local) & theirs->transports;
    if (tow_handshake_encrypts(handshake)) {
        common &= ~(unsigned)TOW_USE_RDMA;
        if (!(common & TOW_USE_TCP))
            return tow_fail(TOW_CONNECT_ERROR, "one side asks for encrypt, which needs tcp among "
                                               "the transports of both. Allow it");
        if (tow_tls_load(cm->config) != TOW_OK)
            return TOW_UNSUPPORTED;
    }
    common &= handshake->local ? TOW_USE_SHM : TOW_USE_NETWORK;
    if (!common)
        return tow_fail(TOW_CONNECT_ERROR,
                        "the two nodes' transports have nothing in common that reaches from one to "
                        "the other. Allow tcp on both, or shm if they share a host");
    tow_status status = TOW_OK;
    for (size_t i = 0; i < TOW_COUNT(links) && status == TOW_OK; i++)
        if (common & links[i].transport)
            status = links[i].prepare(handshake, theirs);
    return status;
}

void tow_handshake_key_link(tow_handshake *handshake, const tow_transcript *transcript,
                            unsigned proved, const uint8_t *secret, bool caller)
{
    if (!tow_handshake_encrypts(handshake))
        return;
    const tow_conn_manager *cm = handshake->cm;
    TOW_ASSERT(proved); /* By the last rule in auth.h. */
    const char *token = proved & TOW_HAS_TOKEN ? tow_auth_token(&cm->auth, cm->config) : NULL;
    tow_tls_key key =
        tow_transcript_key(transcript, token, proved & TOW_HAS_SECRET ? secret : NULL);
    tow_tcp_encrypt(handshake->link, &key, caller);
    explicit_bzero(&key, sizeof key);
}

tow_status tow_handshake_complete(tow_handshake *handshake, const tow_handshake_result *result,
                                  tow_peer **peer)
{
    tow_link *link = handshake->link;
    tow_peer *made = calloc(1, handshake->cm->peer_size);
    if (!made)
        return tow_fail_memory();
    tow_source_stop(handshake->cm->engine, &handshake->source);
    tow_status status = link->methods->attach(link, handshake->source.fd, handshake->message.tail,
                                              handshake->message.head.tail_size);
    if (status != TOW_OK) {
        free(made);
        return status;
    }
    handshake->link = NULL;
    handshake->source.fd = -1;
    tow_peer_begin(made, handshake->cm, link, result);
    *peer = made;
    return TOW_OK;
}

/* The label keeps the key apart from the proofs, which cover the transcript alone. */
tow_session tow_handshake_session(const tow_handshake *handshake, const char *token,
                                  const uint8_t *secret)
{
    tow_session session = {0};
    if (handshake->local)
        return session;
    struct {
        char label[8];
        tow_transcript transcript;
    } input = {"session", handshake->transcript};
    tow_digest key = token ? tow_hmac(token, strlen(token), &input, sizeof input)
                           : tow_hmac(secret, secret ? TOW_SECRET_SIZE : 0, &input, sizeof input);
    memcpy(&session.id, &input.transcript, sizeof session.id);
    memcpy(session.key, &key, sizeof session.key);
    return session;
}
