/* The caller's half of the handshake, on one socket. */
#include "peer/conn_manager.h"
#include "peer/dial.h"
#include "peer/handshake.h"

#include <errno.h>
#include <sys/epoll.h>

typedef enum attempt_state { CONNECTING, SENT_HELLO, SENT_REQUEST } attempt_state;

typedef struct attempt {
    tow_list link;
    tow_dial *dial;
    attempt_state state;
    bool at_own_address; /* Another host has listed an address that this one has too. */
    tow_handshake handshake;
} attempt;

static void end_attempt(attempt *one)
{
    tow_list_remove(&one->link);
    tow_handshake_end(&one->handshake);
    free(one);
}

static void end_other_attempts(tow_dial *dial, const attempt *kept)
{
    TOW_LIST_EACH (entry, &dial->attempts)
        if (TOW_CONTAINER_OF(entry, attempt, link) != kept)
            end_attempt(TOW_CONTAINER_OF(entry, attempt, link));
}

void tow_dial_end_attempts(tow_dial *dial)
{
    end_other_attempts(dial, NULL);
}

/* The text is this thread's last error. */
static void fail_attempt(attempt *one, tow_status status, int weight)
{
    tow_dial *dial = one->dial;
    /* What answers at our own address says nothing about whether the node lives. */
    tow_dial_note(dial, status,
                  one->at_own_address && weight != TOW_DECISIVE ? TOW_OWN_ADDRESS : weight);
    end_attempt(one);
    tow_dial_progress(dial);
}

static tow_status explain(const tow_dial *dial, int error, int *weight)
{
    if (error == ENOENT)
        error = ECONNREFUSED;
    errno = error;
    *weight = error == ECONNREFUSED ? TOW_REFUSED : TOW_NO_ROUTE;
    if (error == ECONNREFUSED && dial->by_address && *dial->target.host)
        return tow_fail(TOW_CONNECT_ERROR, "its port is refused. Its process has ended, or its "
                                           "advertise option does not lead to its port");
    if (error == ECONNREFUSED && dial->by_address)
        return tow_fail(TOW_CONNECT_ERROR,
                        "its port is refused, so its process has ended or closed "
                        "the node. Get the new node's address");
    if (error == ECONNREFUSED)
        return tow_fail(TOW_CONNECT_ERROR, "the connection was refused, so nothing listens there. "
                                           "Start the listener first, or connect with retry");
    if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) {
        *weight = TOW_DECISIVE;
        return tow_fail_errno("open a socket");
    }
    if (dial->target.is_path)
        return tow_fail(TOW_CONNECT_ERROR,
                        "%m. Check the path, and that this user may write to it");
    return tow_fail(TOW_CONNECT_ERROR,
                    "the host is unreachable (%m). Check the address, the routes and any firewall");
}

static int connection_error(const attempt *one)
{
    int error = 0, fd = one->handshake.source.fd;
    socklen_t size = sizeof error;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size);
    /* It was connected, and may have been told why it no longer is. */
    if (error == ECONNRESET || error == EPIPE)
        return 0;
    if (error || one->handshake.local)
        return error;
    tow_sockaddr ours, theirs;
    if (!tow_socket_end(fd, true, &ours) || !tow_socket_end(fd, false, &theirs))
        return EINPROGRESS;
    /* TCP connects a socket to itself if it happens to get the very port that it calls. */
    char texts[2][TOW_SOCKADDR_TEXT];
    tow_sockaddr_format(&ours, texts[0]);
    tow_sockaddr_format(&theirs, texts[1]);
    return strcmp(texts[0], texts[1]) ? 0 : ECONNREFUSED;
}

/* If the other side has gone, reading shows that, with its reason. */
static tow_status send_message(const tow_handshake *handshake, const tow_handshake_header *head,
                               const void *tail)
{
    bool sent = tow_handshake_msg_send(handshake->source.fd, head, tail, handshake->segment);
    return sent || errno == EPIPE || errno == ECONNRESET ? TOW_OK
                                                         : tow_fail_errno("send the handshake");
}

static void send_hello(attempt *one)
{
    tow_handshake *handshake = &one->handshake;
    int error = connection_error(one), weight = TOW_DECISIVE;
    if (error == EINPROGRESS)
        return;
    tow_handshake_header hello = tow_handshake_header_of(TOW_HELLO, 0);
    tow_status status =
        error ? explain(one->dial, error, &weight) : tow_random(&hello.nonce, sizeof hello.nonce);
    tow_handshake_header_sign(&hello, NULL, &handshake->transcript, NULL, NULL);
    if (status == TOW_OK)
        status = tow_source_watch(handshake->cm->engine, &handshake->source, EPOLLIN);
    if (status == TOW_OK)
        status = send_message(handshake, &hello, NULL);
    if (status != TOW_OK) {
        fail_attempt(one, status, weight);
        return;
    }
    one->state = SENT_HELLO;
    one->dial->answered = true;
}

static const uint8_t *secret_of(const tow_dial *dial)
{
    return dial->by_address ? dial->address.secret : NULL;
}

/* NULL where a proof would serve nothing: the callee cannot check it, or both sides trust each
 * other without it. */
static const char *token_to_prove(const tow_handshake *handshake)
{
    unsigned ours = handshake->our_policy, theirs = handshake->their_policy;
    if (!(theirs & (TOW_TOKEN_GIVEN | TOW_TOKEN_FROM_FILE)) ||
        (tow_auth_judge(ours, theirs, 0) == TOW_TRUSTED &&
         tow_auth_judge(theirs, ours, 0) == TOW_TRUSTED))
        return NULL;
    return tow_auth_token(&handshake->cm->auth, handshake->cm->config);
}

static void request(attempt *one)
{
    tow_dial *dial = one->dial;
    tow_handshake *handshake = &one->handshake;
    const tow_config *config = dial->cm->config;
    tow_status status = tow_handshake_prepare(handshake, &handshake->message.head);
    if (status != TOW_OK) {
        fail_attempt(one, status, TOW_DECISIVE);
        return;
    }
    tow_handshake_header head =
        tow_handshake_header_of(TOW_REQUEST, handshake->link->link_address_size);
    head.instance = dial->cm->instance;
    head.listener = dial->listener;
    head.transports = tow_handshake_transports(dial->cm, handshake->local);
    head.peer_timeout = config->peer_timeout;
    memcpy(head.caller_end, dial->our_end, TOW_SOCKADDR_TEXT);
    memcpy(head.callee_end, dial->their_end, TOW_SOCKADDR_TEXT);
    tow_sockaddr ours;
    if (!handshake->local && tow_socket_end(handshake->source.fd, true, &ours))
        tow_sockaddr_format(&ours, head.caller_end);
    /* These would travel in the clear, and only a node that calls itself needs them. */
    if (tow_handshake_encrypts(handshake) && dial->address.instance != dial->cm->instance) {
        memset(head.caller_end, 0, sizeof head.caller_end);
        memset(head.callee_end, 0, sizeof head.callee_end);
    }
    head.policy = handshake->our_policy;
    tow_handshake_header_sign(&head, handshake->link->link_address, &handshake->transcript,
                              token_to_prove(handshake), secret_of(dial));
    one->state = SENT_REQUEST;
    status = send_message(handshake, &head, handshake->link->link_address);
    tow_socket_close(&handshake->segment);
    if (status != TOW_OK)
        fail_attempt(one, status, TOW_DECISIVE);
}

static void learn_listener(attempt *one)
{
    tow_dial *dial = one->dial;
    tow_sockaddr sockaddr;
    dial->address.instance = one->handshake.message.head.instance;
    dial->listener = one->handshake.message.head.listener;
    if (tow_socket_end(one->handshake.source.fd, true, &sockaddr))
        tow_sockaddr_format(&sockaddr, dial->our_end);
    if (tow_socket_end(one->handshake.source.fd, false, &sockaddr))
        tow_sockaddr_format(&sockaddr, dial->their_end);
    else if (dial->target.is_path)
        tow_format(dial->their_end, sizeof dial->their_end, "%s", dial->name);
}

static void on_challenge(attempt *one)
{
    tow_dial *dial = one->dial;
    tow_handshake *handshake = &one->handshake;
    const tow_handshake_header *challenge = &handshake->message.head;
    bool at_listener = !dial->by_address && !handshake->local;
    if (at_listener || dial->target.is_path)
        learn_listener(one);
    if (challenge->instance != dial->address.instance) {
        fail_attempt(one,
                     tow_fail(TOW_CONNECT_ERROR,
                              "another node has its port now, so its process has "
                              "ended. Get the new node's address"),
                     TOW_WRONG_NODE);
        return;
    }
    unsigned proved = tow_handshake_msg_verify(&handshake->message, &handshake->transcript, NULL,
                                               secret_of(dial));
    if (dial->by_address && !proved) {
        fail_attempt(one,
                     tow_fail(TOW_AUTH_ERROR,
                              "it could not prove the address's secret, so it is not "
                              "the node that was meant. Get that node's address again"),
                     TOW_WRONG_NODE);
        return;
    }
    end_other_attempts(dial, one);
    dial->failure = TOW_OK;
    handshake->their_policy = challenge->policy;
    bool both_share = challenge->transports & dial->cm->config->transports & TOW_USE_SHM;
    if (at_listener && both_share && (tow_dial_local_peer(dial) || dial->failure)) {
        end_attempt(one);
        tow_dial_progress(dial);
    } else {
        request(one);
    }
}

static void on_answer(attempt *one)
{
    tow_dial *dial = one->dial;
    tow_handshake *handshake = &one->handshake;
    const tow_handshake_header *answer = &handshake->message.head;
    tow_handshake_result result = {.instance = dial->address.instance,
                                   .peer_timeout = answer->peer_timeout,
                                   .local_address = dial->our_end,
                                   .remote_address = dial->their_end,
                                   .private_data = dial->private_data};
    tow_peer *peer;
    tow_status status;
    tow_transcript to_request = handshake->transcript;
    unsigned proved = tow_handshake_msg_verify(&handshake->message, &handshake->transcript,
                                               token_to_prove(handshake), secret_of(dial));
    tow_admission admission =
        tow_auth_judge(handshake->our_policy, handshake->their_policy, proved);
    result.trusted = admission == TOW_TRUSTED;
    if (admission == TOW_DENIED || (dial->by_address && !(proved & TOW_HAS_SECRET))) {
        status =
            tow_fail(TOW_AUTH_ERROR, "it could not prove the token or the address's secret, so "
                                     "it is not the node that was meant. Check what listens there");
    } else {
        tow_handshake_key_link(handshake, &to_request, proved, secret_of(dial), true);
        status = tow_handshake_complete(handshake, &result, &peer);
    }
    if (status != TOW_OK) {
        fail_attempt(one, status, TOW_DECISIVE);
        return;
    }
    peer->session = tow_handshake_session(
        handshake, proved & TOW_HAS_TOKEN ? token_to_prove(handshake) : NULL, secret_of(dial));
    tow_dial_await_opening(dial, peer);
}

static void on_refusal(attempt *one)
{
    uint32_t status = one->handshake.message.head.status;
    const tow_conn_manager *cm = one->dial->cm;
    if (status == TOW_PENDING) {
        fail_attempt(one, tow_fail(TOW_PENDING, "it is busy"), TOW_DECISIVE);
        return;
    }
    if (status == TOW_AUTH_ERROR && one->state == SENT_REQUEST)
        tow_auth_explain(&cm->auth, cm->config, one->handshake.their_policy);
    else
        tow_set_error("the other side reports: %s", one->handshake.message.tail);
    fail_attempt(one,
                 status == TOW_AUTH_ERROR || status == TOW_LIMIT_EXCEEDED ||
                         status == TOW_UNSUPPORTED
                     ? (tow_status)status
                     : TOW_CONNECT_ERROR,
                 TOW_DECISIVE);
}

static void on_socket(tow_source *source)
{
    attempt *one = TOW_CONTAINER_OF(source, attempt, handshake.source);
    if (one->state == CONNECTING) {
        send_hello(one);
        return;
    }
    tow_reading reading = tow_handshake_read(&one->handshake);
    const tow_handshake_header *head = &one->handshake.message.head;
    uint32_t step = reading == TOW_READ_WHOLE ? head->step : 0;
    if (step == TOW_CHALLENGE && one->state == SENT_HELLO)
        on_challenge(one);
    else if (step == TOW_ANSWER && one->state == SENT_REQUEST)
        on_answer(one);
    else if (step == TOW_REFUSAL)
        on_refusal(one);
    else if (reading == TOW_READ_OTHER_VERSION)
        fail_attempt(
            one,
            tow_fail(TOW_CONNECT_ERROR,
                     "it speaks version %u of towline's protocol, and this side version %d. "
                     "Install the same release on both",
                     head->version, TOW_PROTOCOL_VERSION),
            TOW_DECISIVE);
    else if (reading == TOW_READ_ENDED)
        fail_attempt(one,
                     tow_fail(TOW_CONNECT_ERROR,
                              "it hung up during the handshake. Check that a towline "
                              "node listens there, and is not closing"),
                     TOW_REFUSED);
    else if (reading != TOW_READ_PART)
        fail_attempt(
            one, tow_fail(TOW_CONNECT_ERROR, "what listens there is not towline. Check the port"),
            TOW_WRONG_NODE);
}

/* Returns 0, or the errno of a socket that failed at once. */
static int start(tow_dial *dial, const struct sockaddr *address, socklen_t size)
{
    int fd = tow_socket_open(address->sa_family);
    bool calling = fd >= 0 && (connect(fd, address, size) == 0 || errno == EINPROGRESS);
    attempt *one = calling ? malloc(sizeof *one) : NULL;
    if (!one) {
        int error = errno;
        tow_socket_close(&fd);
        return error;
    }
    one->dial = dial;
    one->state = CONNECTING;
    tow_sockaddr ours, theirs;
    one->at_own_address = dial->elsewhere && tow_socket_end(fd, true, &ours) &&
                          tow_sockaddr_from(address, &theirs) &&
                          tow_sockaddr_same_host(&ours, &theirs);
    tow_list_append(&dial->attempts, &one->link);
    bool local = address->sa_family == AF_UNIX;
    if (tow_handshake_begin(&one->handshake, dial->cm, fd, local, on_socket, EPOLLOUT) == TOW_OK)
        return 0;
    end_attempt(one);
    return ENOMEM;
}

static void note(tow_dial *dial, int error)
{
    int weight;
    tow_status status = explain(dial, error, &weight);
    tow_dial_note(dial, status, weight);
}

bool tow_dial_sockaddr(tow_dial *dial, const tow_sockaddr *sockaddr)
{
    int error = start(dial, &sockaddr->any, tow_sockaddr_size(sockaddr));
    if (error)
        note(dial, error);
    return !error;
}

bool tow_dial_path(tow_dial *dial)
{
    if (!(dial->cm->config->transports & TOW_USE_SHM)) {
        tow_dial_note(dial, tow_fail(TOW_CONNECT_ERROR, TOW_PATH_NEEDS_SHM_TEXT), TOW_DECISIVE);
        return false;
    }
    struct sockaddr_un name;
    socklen_t size = tow_unix_path(dial->target.host, &name);
    int error = start(dial, (struct sockaddr *)&name, size);
    if (error == EAGAIN)
        tow_dial_note(dial, TOW_PENDING, TOW_DECISIVE);
    else if (error)
        note(dial, error);
    return !error;
}

bool tow_dial_local_peer(tow_dial *dial)
{
    struct sockaddr_un name;
    socklen_t size = tow_unix_name(dial->address.instance, &name);
    int error = start(dial, (struct sockaddr *)&name, size);
    if (error == EAGAIN)
        tow_dial_note(dial, TOW_PENDING, TOW_DECISIVE);
    else if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS)
        note(dial, error);
    return !error;
}
