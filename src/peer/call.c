/* The caller's half of the handshake, on one socket. */
#include "peer/dial.h"
#include "peer/shake.h"

#include <errno.h>
#include <sys/epoll.h>

typedef enum call_state { CONNECTING, SAID_HELLO, REQUESTED } call_state;

typedef struct call {
    tow_list link;
    tow_dial *dial;
    call_state state;
    tow_shake shake;
} call;

static void hang_up(call *one)
{
    tow_list_remove(&one->link);
    tow_shake_end(&one->shake);
    free(one);
}

static void hang_up_others(tow_dial *dial, const call *kept)
{
    TOW_LIST_EACH (entry, &dial->calls)
        if (TOW_OWNER(entry, call, link) != kept)
            hang_up(TOW_OWNER(entry, call, link));
}

void tow_dial_hang_up(tow_dial *dial)
{
    hang_up_others(dial, NULL);
}

/* The text is this thread's last error. */
static void give_up(call *one, tow_status status, int weight)
{
    tow_dial *dial = one->dial;
    tow_dial_note(dial, status, weight);
    hang_up(one);
    tow_dial_review(dial);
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

static int connection_error(const call *one)
{
    int error = 0, fd = one->shake.source.fd;
    socklen_t size = sizeof error;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size);
    /* It was connected, and may have been told why it no longer is. */
    if (error == ECONNRESET || error == EPIPE)
        return 0;
    if (error || one->shake.local)
        return error;
    tow_place ours, theirs;
    if (!tow_socket_end(fd, true, &ours) || !tow_socket_end(fd, false, &theirs))
        return EINPROGRESS;
    /* TCP connects a socket to itself if it happens to get the very port that it calls. */
    char texts[2][TOW_PLACE_TEXT];
    tow_place_format(&ours, texts[0]);
    tow_place_format(&theirs, texts[1]);
    return strcmp(texts[0], texts[1]) ? 0 : ECONNREFUSED;
}

/* If the other side has gone, reading shows that, with its reason. */
static tow_status send_letter(const tow_shake *shake, const tow_greeting *greeting,
                              const void *tail)
{
    bool sent = tow_letter_send(shake->source.fd, greeting, tail, shake->segment);
    return sent || errno == EPIPE || errno == ECONNRESET ? TOW_OK
                                                         : tow_fail_errno("send the handshake");
}

static void say_hello(call *one)
{
    tow_shake *shake = &one->shake;
    int error = connection_error(one), weight = TOW_DECISIVE;
    if (error == EINPROGRESS)
        return;
    tow_greeting hello = tow_greeting_of(TOW_HELLO, 0);
    tow_status status =
        error ? explain(one->dial, error, &weight) : tow_random(&hello.nonce, sizeof hello.nonce);
    tow_greeting_sign(&hello, NULL, &shake->transcript, NULL, NULL);
    if (status == TOW_OK)
        status = tow_source_watch(shake->roster->engine, &shake->source, EPOLLIN);
    if (status == TOW_OK)
        status = send_letter(shake, &hello, NULL);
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
static const char *token_to_prove(const tow_shake *shake)
{
    unsigned ours = shake->our_policy, theirs = shake->their_policy;
    if (!(theirs & (TOW_TOKEN_GIVEN | TOW_TOKEN_FROM_FILE)) ||
        (tow_auth_judge(ours, theirs, 0) == TOW_TRUSTED &&
         tow_auth_judge(theirs, ours, 0) == TOW_TRUSTED))
        return NULL;
    return tow_auth_token(&shake->roster->auth, shake->roster->config);
}

static void request(call *one)
{
    tow_dial *dial = one->dial;
    tow_shake *shake = &one->shake;
    const tow_config *config = dial->roster->config;
    tow_status status = tow_shake_prepare(shake, &shake->letter.head);
    if (status != TOW_OK) {
        give_up(one, status, TOW_DECISIVE);
        return;
    }
    tow_greeting greeting = tow_greeting_of(TOW_REQUEST, shake->link->card_size);
    greeting.instance = dial->roster->instance;
    greeting.listener = dial->listener;
    greeting.transports = config->transports;
    greeting.peer_timeout = config->peer_timeout;
    memcpy(greeting.caller_end, dial->our_end, TOW_PLACE_TEXT);
    memcpy(greeting.callee_end, dial->their_end, TOW_PLACE_TEXT);
    tow_place ours;
    if (!shake->local && tow_socket_end(shake->source.fd, true, &ours))
        tow_place_format(&ours, greeting.caller_end);
    greeting.policy = shake->our_policy;
    tow_greeting_sign(&greeting, shake->link->card, &shake->transcript, token_to_prove(shake),
                      secret_of(dial));
    one->state = REQUESTED;
    status = send_letter(shake, &greeting, shake->link->card);
    tow_socket_close(&shake->segment);
    if (status != TOW_OK)
        give_up(one, status, TOW_DECISIVE);
}

static void learn_listener(call *one)
{
    tow_dial *dial = one->dial;
    tow_place place;
    dial->address.instance = one->shake.letter.head.instance;
    dial->listener = one->shake.letter.head.listener;
    if (tow_socket_end(one->shake.source.fd, true, &place))
        tow_place_format(&place, dial->our_end);
    if (tow_socket_end(one->shake.source.fd, false, &place))
        tow_place_format(&place, dial->their_end);
}

static void on_challenge(call *one)
{
    tow_dial *dial = one->dial;
    tow_shake *shake = &one->shake;
    const tow_greeting *challenge = &shake->letter.head;
    bool at_listener = !dial->by_address && !shake->local;
    if (at_listener)
        learn_listener(one);
    if (challenge->instance != dial->address.instance) {
        give_up(one,
                tow_fail(TOW_CONNECT_ERROR, "another node has its port now, so its process has "
                                            "ended. Get the new node's address"),
                TOW_WRONG_PARTY);
        return;
    }
    unsigned proved = tow_letter_verify(&shake->letter, &shake->transcript, NULL, secret_of(dial));
    if (dial->by_address && !proved) {
        give_up(one,
                tow_fail(TOW_AUTH_ERROR, "it could not prove the address's secret, so it is not "
                                         "the node that was meant. Get that node's address again"),
                TOW_WRONG_PARTY);
        return;
    }
    hang_up_others(dial, one);
    dial->failure = TOW_OK;
    shake->their_policy = challenge->policy;
    bool both_share = challenge->transports & dial->roster->config->transports & TOW_USE_SHM;
    if (at_listener && both_share && (tow_dial_neighbour(dial) || dial->failure)) {
        hang_up(one);
        tow_dial_review(dial);
    } else {
        request(one);
    }
}

static void on_answer(call *one)
{
    tow_dial *dial = one->dial;
    tow_shake *shake = &one->shake;
    const tow_greeting *answer = &shake->letter.head;
    tow_meeting meeting = {.instance = dial->address.instance,
                           .peer_timeout = answer->peer_timeout,
                           .local_address = dial->our_end,
                           .remote_address = dial->their_end,
                           .purpose = dial->purpose};
    tow_peer *peer;
    tow_status status;
    unsigned proved = tow_letter_verify(&shake->letter, &shake->transcript, token_to_prove(shake),
                                        secret_of(dial));
    tow_admission admission = tow_auth_judge(shake->our_policy, shake->their_policy, proved);
    meeting.trusted = admission == TOW_TRUSTED;
    if (admission == TOW_DENIED || (dial->by_address && !(proved & TOW_HAS_SECRET)))
        status =
            tow_fail(TOW_AUTH_ERROR, "it could not prove the token or the address's secret, so "
                                     "it is not the node that was meant. Check what listens there");
    else
        status = tow_shake_conclude(shake, &meeting, &peer);
    if (status == TOW_OK)
        tow_dial_await_opening(dial, peer);
    else
        give_up(one, status, TOW_DECISIVE);
}

static void on_refusal(call *one)
{
    uint32_t status = one->shake.letter.head.status;
    const tow_roster *roster = one->dial->roster;
    if (status == TOW_AUTH_ERROR && one->state == REQUESTED)
        tow_auth_explain(&roster->auth, roster->config, one->shake.their_policy);
    else
        tow_set_error("the other side reports: %s", one->shake.letter.tail);
    give_up(one,
            status == TOW_AUTH_ERROR || status == TOW_LIMIT_EXCEEDED || status == TOW_UNSUPPORTED
                ? (tow_status)status
                : TOW_CONNECT_ERROR,
            TOW_DECISIVE);
}

static void on_socket(tow_source *source)
{
    call *one = TOW_OWNER(source, call, shake.source);
    if (one->state == CONNECTING) {
        say_hello(one);
        return;
    }
    tow_reading reading = tow_shake_read(&one->shake);
    const tow_greeting *head = &one->shake.letter.head;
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
                TOW_WRONG_PARTY);
}

/* Returns 0, or the errno of a socket that failed at once. */
static int start(tow_dial *dial, const struct sockaddr *address, socklen_t size)
{
    int fd = tow_socket_open(address->sa_family);
    bool calling = fd >= 0 && (connect(fd, address, size) == 0 || errno == EINPROGRESS);
    call *one = calling ? malloc(sizeof *one) : NULL;
    if (!one) {
        int error = errno;
        tow_socket_close(&fd);
        return error;
    }
    one->dial = dial;
    one->state = CONNECTING;
    tow_list_append(&dial->calls, &one->link);
    bool local = address->sa_family == AF_UNIX;
    if (tow_shake_begin(&one->shake, dial->roster, fd, local, on_socket, EPOLLOUT) == TOW_OK)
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

bool tow_dial_place(tow_dial *dial, const tow_place *place)
{
    int error = start(dial, &place->any, tow_place_size(place));
    if (error)
        note(dial, error);
    return !error;
}

bool tow_dial_neighbour(tow_dial *dial)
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
