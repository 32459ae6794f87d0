/* Both halves of a data socket's handshake. */
#include "peer/conn_manager.h"
#include "peer/data_sockets.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/resource.h>

typedef enum join_state { CONNECTING, SENT_HELLO, SENT_JOIN } join_state;

typedef struct join {
    tow_list link;
    tow_peer *peer;
    unsigned index;
    join_state state;
    tow_timer deadline;
    tow_handshake handshake;
} join;

/* Data sockets leave half of the process's descriptors to what cannot do without them. */
static bool can_spare(int fd)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)fd < limit.rlim_cur / 2;
}

static void release(join *one)
{
    tow_list_remove(&one->link);
    tow_timer_stop(one->peer->engine, &one->deadline);
    tow_handshake_end(&one->handshake);
    free(one);
}

void tow_data_socket_cancel_joins(tow_peer *peer)
{
    TOW_LIST_EACH (entry, &peer->data_sockets->joins)
        release(TOW_CONTAINER_OF(entry, join, link));
}

static void give_up(join *one)
{
    tow_log(one->peer->engine, TOW_LOG_DEBUG, "a data socket to %s could not be opened",
            one->peer->peer_info.name);
    release(one);
}

static void on_deadline(tow_timer *timer)
{
    give_up(TOW_CONTAINER_OF(timer, join, deadline));
}

/* A connect that has failed shows as a failure to send. */
static bool send_hello(join *one)
{
    tow_handshake *handshake = &one->handshake;
    tow_handshake_header hello = tow_handshake_header_of(TOW_HELLO, 0);
    if (tow_random(&hello.nonce, sizeof hello.nonce) != TOW_OK)
        return false;
    tow_transcript transcript = handshake->transcript;
    tow_handshake_header_sign(&hello, NULL, &transcript, NULL, NULL);
    errno = 0;
    if (!tow_handshake_msg_send(handshake->source.fd, &hello, NULL, -1))
        return errno == EAGAIN;
    handshake->transcript = transcript;
    one->state = SENT_HELLO;
    return tow_source_watch(one->peer->engine, &handshake->source, EPOLLIN) == TOW_OK;
}

/* A load balancer may have led to another node. */
static bool on_challenge(join *one)
{
    tow_handshake *handshake = &one->handshake;
    const tow_peer *peer = one->peer;
    if (handshake->message.head.instance != peer->instance)
        return false;
    tow_handshake_msg_verify(&handshake->message, &handshake->transcript, NULL, NULL);
    tow_join tail = {peer->session.id, one->index};
    tow_handshake_header head = tow_handshake_header_of(TOW_JOIN, sizeof tail);
    tow_handshake_header_sign(&head, &tail, &handshake->transcript, NULL, peer->session.key);
    one->state = SENT_JOIN;
    return tow_handshake_msg_send(handshake->source.fd, &head, &tail, -1);
}

static bool on_answer(join *one)
{
    tow_handshake *handshake = &one->handshake;
    tow_peer *peer = one->peer;
    if (!tow_handshake_msg_verify(&handshake->message, &handshake->transcript, NULL,
                                  peer->session.key) ||
        peer->state != TOW_PEER_OPEN)
        return false;
    tow_source_stop(peer->engine, &handshake->source);
    if (tow_tcp_add_data_socket(peer->link, handshake->source.fd) != TOW_OK)
        return false;
    handshake->source.fd = -1;
    tow_peer_signal(peer, &(tow_frame){.data_socket = {TOW_FRAME_DATA_SOCKET, .index = one->index}},
                    NULL, 0);
    release(one);
    return true;
}

static bool progress(join *one)
{
    if (one->state == CONNECTING)
        return send_hello(one);
    tow_reading reading = tow_handshake_read(&one->handshake);
    if (reading != TOW_READ_WHOLE)
        return reading == TOW_READ_PART;
    uint32_t step = one->handshake.message.head.step;
    if (one->state == SENT_HELLO)
        return step == TOW_CHALLENGE && on_challenge(one);
    return step == TOW_ANSWER && on_answer(one);
}

static void on_socket(tow_source *source)
{
    join *one = TOW_CONTAINER_OF(source, join, handshake.source);
    if (!progress(one))
        give_up(one);
}

void tow_data_socket_join(tow_peer *peer, const tow_sockaddr *sockaddr, unsigned index)
{
    int fd = tow_socket_open(sockaddr->any.sa_family);
    bool calling =
        fd >= 0 && can_spare(fd) &&
        (connect(fd, &sockaddr->any, tow_sockaddr_size(sockaddr)) == 0 || errno == EINPROGRESS);
    join *one = calling ? malloc(sizeof *one) : NULL;
    if (!one) {
        tow_socket_close(&fd);
        return;
    }
    memset(one, 0, offsetof(join, handshake));
    one->peer = peer;
    one->index = index;
    tow_list_append(&peer->data_sockets->joins, &one->link);
    tow_timer_start(peer->engine, &one->deadline, peer->cm->config->peer_timeout, on_deadline);
    if (tow_handshake_begin(&one->handshake, peer->cm, fd, false, on_socket, EPOLLOUT) != TOW_OK)
        give_up(one);
}

static tow_peer *find_peer(const tow_conn_manager *cm, uint64_t session_id)
{
    TOW_LIST_EACH (entry, &cm->peers) {
        tow_peer *peer = TOW_CONTAINER_OF(entry, tow_peer, member);
        if (peer->data_sockets && peer->called_us && peer->session.id == session_id)
            return peer;
    }
    return NULL;
}

tow_status tow_data_socket_accept(tow_handshake *handshake)
{
    tow_join tail = {0};
    bool well_formed = !handshake->local && handshake->message.head.tail_size == sizeof tail;
    if (well_formed)
        memcpy(&tail, handshake->message.tail, sizeof tail);
    tow_peer *peer = well_formed ? find_peer(handshake->cm, tail.session_id) : NULL;
    if (!peer || tail.index >= TOW_TCP_DATA_SOCKETS_MAX ||
        peer->data_sockets->held[tail.index] >= 0 ||
        !tow_handshake_msg_verify(&handshake->message, &handshake->transcript, NULL,
                                  peer->session.key))
        return tow_fail(TOW_CONNECT_ERROR, "it proved no session that awaits a data socket");
    if (!can_spare(handshake->source.fd))
        return tow_fail(TOW_LIMIT_EXCEEDED, "too few descriptors are left for a data socket");
    tow_handshake_header head = tow_handshake_header_of(TOW_ANSWER, 0);
    tow_handshake_header_sign(&head, NULL, &handshake->transcript, NULL, peer->session.key);
    if (!tow_handshake_msg_send(handshake->source.fd, &head, NULL, -1))
        return tow_fail(TOW_CONNECT_ERROR, "the handshake broke off");
    tow_source_stop(peer->engine, &handshake->source);
    peer->data_sockets->held[tail.index] = handshake->source.fd;
    handshake->source.fd = -1;
    return TOW_OK;
}
