/* The caller's half of the handshake, on one socket. */
#include "peer/dial.h"
#include "peer/handshake.h"

#include <errno.h>
#include <sys/epoll.h>

typedef enum attempt_state { CONNECTING, SAID_HELLO, REQUESTED } attempt_state;

typedef struct attempt {
    tow_list link;
    tow_dial *dial;
    attempt_state state;
    tow_handshake handshake;
} attempt;

static void hang_up(attempt *one)
{
    tow_list_remove(&one->link);
    tow_handshake_end(&one->handshake);
    free(one);
}

static void hang_up_others(tow_dial *dial, const attempt *kept)
{
    TOW_LIST_EACH (entry, &dial->attempts)
        if (TOW_CONTAINER_OF(entry, attempt, link) != kept)
            hang_up(TOW_CONTAINER_OF(entry, attempt, link));
}

void tow_dial_hang_up(tow_dial *dial)
{
    hang_up_others(dial, NULL);
}

/* The text is this thread's last error. */
static void give_up(attempt *one, tow_status status, int weight)
{
    tow_dial *dial = one->dial;
    tow_dial_note(dial, status, weight);
    hang_up(one);
    tow_dial_progress(dial);
}

static tow_status explain(const tow_dial *dial, int error, int *weight)
{
    errno = error;
    *weight = error == ECONNREFUSED ? TOW_REFUSED : TOW_NO_ROUTE;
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
static tow_status send_handshake_msg(const tow_handshake *handshake,
                                     const tow_handshake_header *handshake_header, const void *tail)
{
    bool sent =
        tow_handshake_msg_send(handshake->source.fd, handshake_header, tail, handshake->segment);
    return sent || errno == EPIPE || errno == ECONNRESET ? TOW_OK
                                                         : tow_fail_errno("send the handshake");
}

static void say_hello(attempt *one)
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
        status = send_handshake_msg(handshake, &hello, NULL);
    if (status != TOW_OK) {
        give_up(one, status, weight);
        return;
    }
    one->state = SAID_HELLO;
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
    tow_status status = tow_handshake_prepare(handshake, &handshake->handshake_msg.head);
    if (status != TOW_OK) {
        give_up(one, status, TOW_DECISIVE);
        return;
    }
    tow_handshake_header handshake_header =
        tow_handshake_header_of(TOW_REQUEST, handshake->link->link_address_size);
    handshake_header.instance = dial->cm->instance;
    handshake_header.listener = dial->listener;
    handshake_header.transports = tow_handshake_transports(dial->cm, handshake->local);
    handshake_header.peer_timeout = config->peer_timeout;
    memcpy(handshake_header.caller_end, dial->our_end, TOW_SOCKADDR_TEXT);
    memcpy(handshake_header.callee_end, dial->their_end, TOW_SOCKADDR_TEXT);
    tow_sockaddr ours;
    if (!handshake->local && tow_socket_end(handshake->source.fd, true, &ours))
        tow_sockaddr_format(&ours, handshake_header.caller_end);
    handshake_header.policy = handshake->our_policy;
    tow_handshake_header_sign(&handshake_header, handshake->link->link_address,
                              &handshake->transcript, token_to_prove(handshake), secret_of(dial));
    one->state = REQUESTED;
    status = send_handshake_msg(handshake, &handshake_header, handshake->link->link_address);
    tow_socket_close(&handshake->segment);
    if (status != TOW_OK)
        give_up(one, status, TOW_DECISIVE);
}

static void learn_listener(attempt *one)
{
    tow_dial *dial = one->dial;
    tow_sockaddr sockaddr;
    dial->address.instance = one->handshake.handshake_msg.head.instance;
    dial->listener = one->handshake.handshake_msg.head.listener;
    if (tow_socket_end(one->handshake.source.fd, true, &sockaddr))
        tow_sockaddr_format(&sockaddr, dial->our_end);
    if (tow_socket_end(one->handshake.source.fd, false, &sockaddr))
        tow_sockaddr_format(&sockaddr, dial->their_end);
}

static void on_challenge(attempt *one)
{
    tow_dial *dial = one->dial;
    tow_handshake *handshake = &one->handshake;
    const tow_handshake_header *challenge = &handshake->handshake_msg.head;
    bool at_listener = !dial->by_address && !handshake->local;
    if (at_listener)
        learn_listener(one);
    if (challenge->instance != dial->address.instance) {
        give_up(one,
                tow_fail(TOW_CONNECT_ERROR, "another node has its port now, so its process has "
                                            "ended. Get the new node's address"),
                TOW_WRONG_NODE);
        return;
    }
    unsigned proved = tow_handshake_msg_verify(&handshake->handshake_msg, &handshake->transcript,
                                               NULL, secret_of(dial));
    if (dial->by_address && !proved) {
        give_up(one,
                tow_fail(TOW_AUTH_ERROR, "it could not prove the address's secret, so it is not "
                                         "the node that was meant. Get that node's address again"),
                TOW_WRONG_NODE);
        return;
    }
    hang_up_others(dial, one);
    dial->failure = TOW_OK;
    handshake->their_policy = challenge->policy;
    bool both_share = challenge->transports & dial->cm->config->transports & TOW_USE_SHM;
    if (at_listener && both_share && (tow_dial_local_peer(dial) || dial->failure)) {
        hang_up(one);
        tow_dial_progress(dial);
    } else {
        request(one);
    }
}

static void on_answer(attempt *one)
{
    tow_dial *dial = one->dial;
    tow_handshake *handshake = &one->handshake;
    const tow_handshake_header *answer = &handshake->handshake_msg.head;
    tow_handshake_result handshake_result = {.instance = dial->address.instance,
                                             .peer_timeout = answer->peer_timeout,
                                             .local_address = dial->our_end,
                                             .remote_address = dial->their_end,
                                             .private_data = dial->private_data};
    tow_peer *peer;
    tow_status status;
    unsigned proved = tow_handshake_msg_verify(&handshake->handshake_msg, &handshake->transcript,
                                               token_to_prove(handshake), secret_of(dial));
    tow_admission admission =
        tow_auth_judge(handshake->our_policy, handshake->their_policy, proved);
    handshake_result.trusted = admission == TOW_TRUSTED;
    if (admission == TOW_DENIED || (dial->by_address && !(proved & TOW_HAS_SECRET)))
        status =
            tow_fail(TOW_AUTH_ERROR, "it could not prove the token or the address's secret, so "
                                     "it is not the node that was meant. Check what listens there");
    else
        status = tow_handshake_complete(handshake, &handshake_result, &peer);
    if (status == TOW_OK)
        tow_dial_await_opening(dial, peer);
    else
        give_up(one, status, TOW_DECISIVE);
}

static void on_refusal(attempt *one)
{
    uint32_t status = one->handshake.handshake_msg.head.status;
    const tow_conn_manager *cm = one->dial->cm;
    if (status == TOW_AUTH_ERROR && one->state == REQUESTED)
        tow_auth_explain(&cm->auth, cm->config, one->handshake.their_policy);
    else
        tow_set_error("the other side reports: %s", one->handshake.handshake_msg.tail);
    give_up(one,
            status == TOW_AUTH_ERROR || status == TOW_LIMIT_EXCEEDED || status == TOW_UNSUPPORTED
                ? (tow_status)status
                : TOW_CONNECT_ERROR,
            TOW_DECISIVE);
}

static void on_socket(tow_source *source)
{
    attempt *one = TOW_CONTAINER_OF(source, attempt, handshake.source);
    if (one->state == CONNECTING) {
        say_hello(one);
        return;
    }
    tow_reading reading = tow_handshake_read(&one->handshake);
    const tow_handshake_header *head = &one->handshake.handshake_msg.head;
    uint32_t step = reading == TOW_READ_WHOLE ? head->step : 0;
    if (step == TOW_CHALLENGE && one->state == SAID_HELLO)
        on_challenge(one);
    else if (step == TOW_ANSWER && one->state == REQUESTED)
        on_answer(one);
    else if (step == TOW_REFUSAL)
        on_refusal(one);
    else if (reading == TOW_READ_OTHER_VERSION)
        give_up(one,
                tow_fail(TOW_CONNECT_ERROR,
                         "it speaks version %u of towline's protocol, and this side version %d. "
                         "Install the same release on both",
                         head->version, TOW_PROTOCOL_VERSION),
                TOW_DECISIVE);
    else if (reading == TOW_READ_ENDED)
        give_up(one,
                tow_fail(TOW_CONNECT_ERROR, "it hung up during the handshake. Check that a towline "
                                            "node listens there, and is not closing"),
                TOW_REFUSED);
    else if (reading != TOW_READ_PART)
        give_up(one,
                tow_fail(TOW_CONNECT_ERROR, "what listens there is not towline. Check the port"),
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
    tow_list_append(&dial->attempts, &one->link);
    bool local = address->sa_family == AF_UNIX;
    if (tow_handshake_begin(&one->handshake, dial->cm, fd, local, on_socket, EPOLLOUT) == TOW_OK)
        return 0;
    hang_up(one);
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
