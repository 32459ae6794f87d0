/* The callee's half of the handshake. Until its proof is checked, a pending connection costs one
 * block of memory and one descriptor, for a bounded time. */
#include "peer/conn_manager.h"
#include "peer/data_sockets.h"
#include "peer/handshake.h"
#include "peer/listen_socket.h"
#include "peer/listener.h"

#include <errno.h>
#include <sys/epoll.h>

/* At TOW_HANDSHAKES_MAX, a pending connection that is older than this gives way to a new one. */
#define SILENT_GRACE (250 * TOW_MS)
#define CHALLENGED_GRACE (2 * TOW_SECOND)

/* A caller may have to start UCX before it can go on, however short peer_timeout is. */
#define CHALLENGED_TIMEOUT (10 * TOW_SECOND)

/* Strangers must not flood the log: after a burst of warnings, there is one in this long. */
#define WARNING_INTERVAL (10 * TOW_SECOND)

enum { WARNING_BURST = 10, ACCEPTS_PER_POLL = 32 };

typedef struct pending_conn {
    tow_list link;
    tow_timer deadline;
    uint64_t accepted_at;
    uint64_t listener; /* The id of the listener that accepted it, or 0. */
    bool challenged, denied;
    char from[TOW_SOCKADDR_TEXT];
    tow_handshake handshake;
} pending_conn;

static void release(pending_conn *pending)
{
    tow_conn_manager *cm = pending->handshake.cm;
    tow_list_remove(&pending->link);
    cm->listening.pending_conn_count--;
    tow_timer_stop(cm->engine, &pending->deadline);
    tow_handshake_end(&pending->handshake);
    free(pending);
}

void tow_pending_conns_close(tow_conn_manager *cm)
{
    TOW_LIST_EACH (entry, &cm->listening.pending_conns)
        release(TOW_CONTAINER_OF(entry, pending_conn, link));
}

/* Sends this thread's last error, unless that is about tokens: the caller has its own text then. */
static void send_refusal(int socket, tow_status status)
{
    const char *text = status == TOW_AUTH_ERROR ? "" : tow_last_error();
    tow_handshake_header refusal = tow_handshake_header_of(TOW_REFUSAL, strlen(text));
    refusal.status = status;
    tow_handshake_msg_send(socket, &refusal, text, -1);
}

static bool may_warn(tow_conn_manager *cm)
{
    uint64_t now = tow_now(), until = TOW_MAX(cm->listening.warned_until, now) + WARNING_INTERVAL;
    if (until > now + WARNING_BURST * WARNING_INTERVAL)
        return false;
    cm->listening.warned_until = until;
    return true;
}

static void reject(pending_conn *pending, const char *why)
{
    tow_conn_manager *cm = pending->handshake.cm;
    cm->refused_handshakes++;
    tow_log(cm->engine, pending->denied && may_warn(cm) ? TOW_LOG_ERROR : TOW_LOG_INFO,
            "refused a connection from %s: %s%s", pending->from,
            pending->denied ? "AuthError: " : "", why);
    release(pending);
}

/* A real caller that was only slow calls again when it reads this. */
static void evict(pending_conn *pending, const char *why)
{
    send_refusal(pending->handshake.source.fd, tow_fail(TOW_PENDING, "call again"));
    reject(pending, why);
}

static void on_deadline(tow_timer *timer)
{
    evict(TOW_CONTAINER_OF(timer, pending_conn, deadline),
          "it did not finish its handshake in time");
}

static tow_handshake_header reply_header(const tow_conn_manager *cm, tow_handshake_step step,
                                         size_t tail_size)
{
    tow_handshake_header head = tow_handshake_header_of(step, tail_size);
    head.instance = cm->instance;
    head.transports = tow_handshake_transports(cm, false);
    head.peer_timeout = cm->config->peer_timeout;
    return head;
}

static tow_status challenge(pending_conn *pending)
{
    tow_handshake *handshake = &pending->handshake;
    tow_handshake_header head = reply_header(handshake->cm, TOW_CHALLENGE, 0);
    tow_status status = tow_random(&head.nonce, sizeof head.nonce);
    if (status != TOW_OK)
        return status;
    head.listener = pending->listener;
    head.policy = handshake->our_policy;
    tow_handshake_msg_verify(&handshake->message, &handshake->transcript, NULL, NULL);
    tow_handshake_header_sign(&head, NULL, &handshake->transcript, NULL, handshake->cm->secret);
    pending->challenged = true;
    tow_timer_start(handshake->cm->engine, &pending->deadline,
                    TOW_MAX(handshake->cm->config->peer_timeout, CHALLENGED_TIMEOUT), on_deadline);
    if (!tow_handshake_msg_send(handshake->source.fd, &head, NULL, -1))
        return tow_fail(TOW_CONNECT_ERROR, "the handshake broke off");
    return TOW_OK;
}

/* A stranger whom this node calls could pass its messages back to it, and so have it prove the
 * token to itself. */
static bool is_reflected(const pending_conn *pending)
{
    const tow_handshake_header *request = &pending->handshake.message.head;
    return !pending->handshake.local && request->instance == pending->handshake.cm->instance &&
           strcmp(request->caller_end, pending->from) != 0;
}

/* It also refuses a caller that would refuse this node, so that both sides learn why. */
static tow_status authenticate(pending_conn *pending, unsigned *proved, bool *trusted)
{
    tow_handshake *handshake = &pending->handshake;
    tow_conn_manager *cm = handshake->cm;
    tow_handshake_header *request = &handshake->message.head;
    *proved = tow_handshake_msg_verify(&handshake->message, &handshake->transcript,
                                       tow_auth_token(&cm->auth, cm->config), cm->secret);
    if (!handshake->local && request->listener)
        request->listener = pending->listener;
    if (!request->listener && !(*proved & TOW_HAS_SECRET))
        return tow_fail(TOW_CONNECT_ERROR, "that port is not a listener's. Connect to a listener, "
                                           "or pass the node's address");
    if (is_reflected(pending))
        return tow_fail(TOW_CONNECT_ERROR, "that address leads back to the calling node, through a "
                                           "relay. A node reaches itself only directly");
    tow_admission admission = tow_auth_judge(handshake->our_policy, request->policy, *proved);
    *trusted = admission == TOW_TRUSTED;
    pending->denied = admission == TOW_DENIED ||
                      tow_auth_judge(request->policy, handshake->our_policy, *proved) == TOW_DENIED;
    if (!pending->denied)
        return TOW_OK;
    if (*proved & TOW_HAS_SECRET) {
        cm->auth.refused_at = tow_now();
        cm->auth.refused_policy = request->policy;
    }
    return tow_auth_explain(&cm->auth, cm->config, request->policy);
}

static tow_status check_room(const tow_handshake *handshake)
{
    tow_conn_manager *cm = handshake->cm;
    if (!tow_cm_make_room(cm))
        return tow_fail(TOW_LIMIT_EXCEEDED,
                        "%d peers wait there to be accepted. Have that node call accept",
                        TOW_UNACCEPTED_MAX);
    if (handshake->segment_lost) {
        errno = EMFILE;
        return tow_fail_errno("take another peer");
    }
    if (handshake->local && handshake->segment < 0)
        return tow_fail(TOW_CONNECT_ERROR, "the request came without shared memory");
    return tow_protocols_admit(cm);
}

static tow_status answer(pending_conn *pending)
{
    tow_handshake *handshake = &pending->handshake;
    tow_conn_manager *cm = handshake->cm;
    tow_handshake_header *request = &handshake->message.head;
    unsigned proved;
    bool trusted;
    handshake->their_policy = request->policy;
    tow_status status = authenticate(pending, &proved, &trusted);
    if (status != TOW_OK)
        return status;
    tow_handshake_result result = {.called_us = true,
                                   .instance = request->instance,
                                   .peer_timeout = request->peer_timeout,
                                   .local_address = "",
                                   .remote_address = "",
                                   .trusted = trusted};
    if (request->listener) {
        result.listener = tow_listen_sockets_find_listener(cm, request->listener);
        if (!result.listener)
            return tow_fail(TOW_CONNECT_ERROR, "the listener has just closed, and so refused");
        tow_sockaddr ours;
        if (!handshake->local && tow_socket_end(handshake->source.fd, true, &ours))
            tow_sockaddr_format(&ours, request->callee_end);
        result.local_address = request->callee_end;
        result.remote_address = handshake->local ? request->caller_end : pending->from;
    }
    int socket = handshake->source.fd;
    tow_peer *peer;
    status = check_room(handshake);
    if (status == TOW_OK)
        status = tow_handshake_prepare(handshake, request);
    if (status == TOW_OK) {
        tow_handshake_key_link(handshake, &handshake->transcript, proved, cm->secret, false);
        status = tow_handshake_complete(handshake, &result, &peer);
    }
    if (status != TOW_OK)
        return status;
    tow_handshake_header head = reply_header(cm, TOW_ANSWER, peer->link->link_address_size);
    const char *token = proved & TOW_HAS_TOKEN ? tow_auth_token(&cm->auth, cm->config) : NULL;
    const uint8_t *secret = proved & TOW_HAS_SECRET ? cm->secret : NULL;
    tow_handshake_header_sign(&head, peer->link->link_address, &handshake->transcript, token,
                              secret);
    peer->session = tow_handshake_session(handshake, token, secret);
    if (!tow_handshake_msg_send(socket, &head, peer->link->link_address, -1))
        tow_peer_start_closing(peer, true);
    return TOW_OK;
}

static void on_message(tow_source *source)
{
    pending_conn *pending = TOW_CONTAINER_OF(source, pending_conn, handshake.source);
    const tow_handshake_header *head = &pending->handshake.message.head;
    tow_reading reading = tow_handshake_read(&pending->handshake);
    bool last = pending->challenged;
    tow_status status;
    if (reading == TOW_READ_PART)
        return;
    if (reading == TOW_READ_ENDED) {
        release(pending); /* A caller on this host does that, to switch to the Unix socket. */
        return;
    }
    if (reading == TOW_READ_OTHER_VERSION) {
        status = tow_fail(TOW_CONNECT_ERROR, "it speaks version %u of the protocol, and we %d",
                          head->version, TOW_PROTOCOL_VERSION);
    } else if (reading == TOW_READ_WHOLE && last && head->step == TOW_JOIN) {
        status = tow_data_socket_accept(&pending->handshake);
    } else if (reading == TOW_READ_FOREIGN || head->step != (last ? TOW_REQUEST : TOW_HELLO)) {
        reject(pending, "it does not speak towline's protocol");
        return;
    } else {
        status = last ? answer(pending) : challenge(pending);
    }
    if (status != TOW_OK) {
        send_refusal(source->fd, status);
        reject(pending, tow_last_error());
    } else if (last) {
        release(pending);
    }
}

/* A socket that the node's address shares may take more interfaces than its listener asked for. */
static uint64_t listener_id_for(const tow_listen_socket *listen_socket, int socket)
{
    const tow_listener *listener = listen_socket->listener;
    tow_sockaddr ours;
    if (!listener ||
        (listen_socket->for_address &&
         !(tow_socket_end(socket, true, &ours) && tow_sockaddr_covers(&listener->bound, &ours))))
        return 0;
    return listener->id;
}

static void add_pending_conn(const tow_listen_socket *listen_socket, int socket)
{
    tow_conn_manager *cm = listen_socket->cm;
    pending_conn *pending = malloc(sizeof *pending);
    if (!pending) {
        send_refusal(socket, tow_fail_memory());
        tow_socket_close(&socket);
        return;
    }
    memset(pending, 0, offsetof(pending_conn, handshake));
    pending->accepted_at = tow_now();
    pending->listener = listener_id_for(listen_socket, socket);
    tow_sockaddr theirs;
    if (tow_socket_end(socket, false, &theirs))
        tow_sockaddr_format(&theirs, pending->from);
    else
        tow_format(pending->from, sizeof pending->from, "a process on this host");
    tow_list_append(&cm->listening.pending_conns, &pending->link);
    cm->listening.pending_conn_count++;
    tow_timer_start(cm->engine, &pending->deadline, cm->config->peer_timeout, on_deadline);
    tow_status status = tow_handshake_begin(&pending->handshake, cm, socket, listen_socket->local,
                                            on_message, EPOLLIN);
    if (status != TOW_OK) {
        send_refusal(socket, status);
        reject(pending, tow_last_error());
    }
}

/* The analyzer cannot see that a connection leaves the list before it is freed. */
// NOLINTBEGIN(clang-analyzer-unix.Malloc)
static pending_conn *find_stalled_conn(const tow_conn_manager *cm)
{
    uint64_t now = tow_now();
    TOW_LIST_EACH (entry, &cm->listening.pending_conns) {
        pending_conn *pending = TOW_CONTAINER_OF(entry, pending_conn, link);
        if (now - pending->accepted_at > (pending->challenged ? CHALLENGED_GRACE : SILENT_GRACE))
            return pending;
    }
    return NULL;
}

// NOLINTEND(clang-analyzer-unix.Malloc)

static int accept_on(const tow_listen_socket *listen_socket)
{
    return tow_socket_adopt(
        accept4(listen_socket->source.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

/* Out of descriptors, a caller would wait in the kernel's queue and never learn why. */
static void refuse_on_spare(const tow_listen_socket *listen_socket)
{
    tow_conn_manager *cm = listen_socket->cm;
    tow_status status = tow_fail_errno("take another peer");
    tow_socket_close(&cm->listening.spare);
    int socket = accept_on(listen_socket);
    if (socket >= 0) {
        send_refusal(socket, status);
        cm->refused_handshakes++;
        tow_log(cm->engine, TOW_LOG_WARNING, "%s", tow_last_error());
    } else if (errno != EAGAIN) {
        tow_listen_sockets_pause(cm);
    }
    tow_socket_close(&socket);
    tow_listen_sockets_keep_spare(cm);
}

void tow_listen_socket_accept(tow_source *source)
{
    const tow_listen_socket *listen_socket = TOW_CONTAINER_OF(source, tow_listen_socket, source);
    tow_conn_manager *cm = listen_socket->cm;
    for (int i = 0; i < ACCEPTS_PER_POLL; i++) {
        bool full = cm->listening.pending_conn_count == TOW_HANDSHAKES_MAX;
        pending_conn *stalled = full ? find_stalled_conn(cm) : NULL;
        if (full && !stalled) {
            tow_listen_sockets_pause(cm);
            return;
        }
        int socket = accept_on(listen_socket);
        if (socket < 0) {
            if (errno == EMFILE || errno == ENFILE)
                refuse_on_spare(listen_socket);
            else if (errno == ENOMEM || errno == ENOBUFS)
                tow_listen_sockets_pause(cm);
            return;
        }
        if (stalled)
            evict(stalled, "it lingered while others waited");
        add_pending_conn(listen_socket, socket);
    }
}
