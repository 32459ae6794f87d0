/* The callee's half of the handshake. Until its proof is checked, a visitor costs one block of
 * memory and one descriptor, for a bounded time. */
#include "peer/door.h"
#include "peer/shake.h"

#include <errno.h>
#include <sys/epoll.h>

/* When there are too many visitors, one may be shown out after this long. */
#define SILENT_GRACE (250 * TOW_MS)
#define GREETED_GRACE (2 * TOW_SECOND)

/* A caller may have to start UCX before it can go on, however short peer_timeout is. */
#define GREETED_PATIENCE (10 * TOW_SECOND)

/* Strangers must not flood the log: after a burst of warnings, there is one in this long. */
#define WARNING_INTERVAL (10 * TOW_SECOND)

enum { WARNING_BURST = 10, ADMISSIONS_PER_TURN = 32 };

typedef struct visitor {
    tow_list link;
    tow_timer deadline;
    uint64_t came_at;
    uint64_t listener; /* The id of its door's, or 0. */
    bool greeted, denied;
    char from[TOW_PLACE_TEXT];
    tow_shake shake;
} visitor;

static void dismiss(visitor *guest)
{
    tow_roster *roster = guest->shake.roster;
    tow_list_remove(&guest->link);
    roster->visitor_count--;
    tow_timer_stop(roster->engine, &guest->deadline);
    tow_shake_end(&guest->shake);
    free(guest);
}

void tow_visitors_dismiss(tow_roster *roster)
{
    TOW_LIST_EACH (entry, &roster->visitors)
        dismiss(TOW_OWNER(entry, visitor, link));
}

/* Sends this thread's last error, unless that is about tokens: the caller has its own text then. */
static void send_refusal(int socket, tow_status status)
{
    const char *text = status == TOW_AUTH_ERROR ? "" : tow_last_error();
    tow_greeting refusal = tow_greeting_of(TOW_REFUSAL, strlen(text));
    refusal.status = status;
    tow_letter_send(socket, &refusal, text, -1);
}

static bool may_warn(tow_roster *roster)
{
    uint64_t now = tow_now(), until = TOW_MAX(roster->warned_until, now) + WARNING_INTERVAL;
    if (until > now + WARNING_BURST * WARNING_INTERVAL)
        return false;
    roster->warned_until = until;
    return true;
}

static void turn_away(visitor *guest, const char *why)
{
    tow_roster *roster = guest->shake.roster;
    roster->refused_handshakes++;
    tow_log(roster->engine, guest->denied && may_warn(roster) ? TOW_LOG_WARNING : TOW_LOG_INFO,
            "refused a connection from %s: %s%s", guest->from, guest->denied ? "AuthError: " : "",
            why);
    dismiss(guest);
}

static void on_deadline(tow_timer *timer)
{
    turn_away(TOW_OWNER(timer, visitor, deadline), "it did not finish its handshake in time");
}

static tow_greeting introduce(const tow_roster *roster, tow_greeting_step step, size_t tail_size)
{
    tow_greeting greeting = tow_greeting_of(step, tail_size);
    greeting.instance = roster->instance;
    greeting.transports = roster->config->transports;
    greeting.peer_timeout = roster->config->peer_timeout;
    return greeting;
}

static tow_status challenge(visitor *guest)
{
    tow_shake *shake = &guest->shake;
    tow_greeting greeting = introduce(shake->roster, TOW_CHALLENGE, 0);
    tow_status status = tow_random(&greeting.nonce, sizeof greeting.nonce);
    if (status != TOW_OK)
        return status;
    greeting.listener = guest->listener;
    greeting.policy = shake->our_policy;
    tow_letter_verify(&shake->letter, &shake->transcript, NULL, NULL);
    tow_greeting_sign(&greeting, NULL, &shake->transcript, NULL, shake->roster->secret);
    guest->greeted = true;
    tow_timer_start(shake->roster->engine, &guest->deadline,
                    TOW_MAX(shake->roster->config->peer_timeout, GREETED_PATIENCE), on_deadline);
    if (!tow_letter_send(shake->source.fd, &greeting, NULL, -1))
        return tow_fail(TOW_CONNECT_ERROR, "the handshake broke off");
    return TOW_OK;
}

/* A stranger whom this node calls could pass its messages back to it, and so have it prove the
 * token to itself. */
static bool is_reflected(const visitor *guest)
{
    const tow_greeting *request = &guest->shake.letter.head;
    return !guest->shake.local && request->instance == guest->shake.roster->instance &&
           strcmp(request->caller_end, guest->from) != 0;
}

/* It also refuses a caller that would refuse this node, so that both sides learn why. */
static tow_status authenticate(visitor *guest, unsigned *proved, bool *trusted)
{
    tow_shake *shake = &guest->shake;
    tow_roster *roster = shake->roster;
    tow_greeting *request = &shake->letter.head;
    *proved = tow_letter_verify(&shake->letter, &shake->transcript,
                                tow_auth_token(&roster->auth, roster->config), roster->secret);
    if (!shake->local)
        request->listener = guest->listener;
    if (!request->listener && !(*proved & TOW_HAS_SECRET))
        return tow_fail(TOW_CONNECT_ERROR, "that port is not a listener's. Connect to a listener, "
                                           "or pass the node's address");
    if (is_reflected(guest))
        return tow_fail(TOW_CONNECT_ERROR, "that address leads back to the calling node, through a "
                                           "relay. A node reaches itself only directly");
    tow_admission admission = tow_auth_judge(shake->our_policy, request->policy, *proved);
    *trusted = admission == TOW_TRUSTED;
    guest->denied = admission == TOW_DENIED ||
                    tow_auth_judge(request->policy, shake->our_policy, *proved) == TOW_DENIED;
    if (!guest->denied)
        return TOW_OK;
    if (*proved & TOW_HAS_SECRET) {
        roster->auth.refused_at = tow_now();
        roster->auth.refused_policy = request->policy;
    }
    return tow_auth_explain(&roster->auth, roster->config, request->policy);
}

static tow_status check_room(const tow_shake *shake)
{
    tow_roster *roster = shake->roster;
    if (!tow_roster_make_room(roster))
        return tow_fail(TOW_LIMIT_EXCEEDED,
                        "%d peers wait there to be accepted. Have that node call accept",
                        TOW_UNACCEPTED_MAX);
    if (shake->segment_lost) {
        errno = EMFILE;
        return tow_fail_errno("take another peer");
    }
    if (shake->local && shake->segment < 0)
        return tow_fail(TOW_CONNECT_ERROR, "the request came without shared memory");
    return roster->service->admit(roster);
}

static tow_status answer(visitor *guest)
{
    tow_shake *shake = &guest->shake;
    tow_roster *roster = shake->roster;
    tow_greeting *request = &shake->letter.head;
    unsigned proved;
    bool trusted;
    tow_status status = authenticate(guest, &proved, &trusted);
    if (status != TOW_OK)
        return status;
    tow_meeting meeting = {.called_us = true,
                           .instance = request->instance,
                           .peer_timeout = request->peer_timeout,
                           .local_address = "",
                           .remote_address = "",
                           .trusted = trusted};
    if (request->listener) {
        meeting.listener = tow_doors_find_listener(roster, request->listener);
        if (!meeting.listener)
            return tow_fail(TOW_CONNECT_ERROR, "the listener has just closed, and so refused");
        tow_place ours;
        if (!shake->local && tow_socket_end(shake->source.fd, true, &ours))
            tow_place_format(&ours, request->callee_end);
        meeting.local_address = request->callee_end;
        meeting.remote_address = shake->local ? request->caller_end : guest->from;
    }
    int socket = shake->source.fd;
    tow_peer *peer;
    status = check_room(shake);
    if (status == TOW_OK)
        status = tow_shake_prepare(shake, request);
    if (status == TOW_OK)
        status = tow_shake_conclude(shake, &meeting, &peer);
    if (status != TOW_OK)
        return status;
    tow_greeting greeting = introduce(roster, TOW_ANSWER, peer->link->card_size);
    tow_greeting_sign(&greeting, peer->link->card, &shake->transcript,
                      proved & TOW_HAS_TOKEN ? tow_auth_token(&roster->auth, roster->config) : NULL,
                      proved & TOW_HAS_SECRET ? roster->secret : NULL);
    if (!tow_letter_send(socket, &greeting, peer->link->card, -1))
        tow_peer_start_closing(peer, true);
    return TOW_OK;
}

static void on_letter(tow_source *source)
{
    visitor *guest = TOW_OWNER(source, visitor, shake.source);
    const tow_greeting *head = &guest->shake.letter.head;
    tow_reading reading = tow_shake_read(&guest->shake);
    bool last = guest->greeted;
    tow_status status;
    if (reading == TOW_READ_PART)
        return;
    if (reading == TOW_READ_ENDED) {
        dismiss(guest); /* As does a neighbour, on its way to the Unix socket. */
        return;
    }
    if (reading == TOW_READ_OTHER_VERSION) {
        status = tow_fail(TOW_CONNECT_ERROR, "it speaks version %u of the protocol, and we %d",
                          head->version, TOW_PROTOCOL_VERSION);
    } else if (reading == TOW_READ_FOREIGN || head->step != (last ? TOW_REQUEST : TOW_HELLO)) {
        turn_away(guest, "it does not speak towline's protocol");
        return;
    } else {
        status = last ? answer(guest) : challenge(guest);
    }
    if (status != TOW_OK) {
        send_refusal(source->fd, status);
        turn_away(guest, tow_last_error());
    } else if (last) {
        dismiss(guest);
    }
}

static void receive(const tow_door *door, int socket)
{
    tow_roster *roster = door->roster;
    visitor *guest = malloc(sizeof *guest);
    if (!guest) {
        send_refusal(socket, tow_fail_memory());
        tow_socket_close(&socket);
        return;
    }
    memset(guest, 0, offsetof(visitor, shake));
    guest->came_at = tow_now();
    guest->listener = door->listener ? door->listener->id : 0;
    tow_place theirs;
    if (tow_socket_end(socket, false, &theirs))
        tow_place_format(&theirs, guest->from);
    else
        tow_format(guest->from, sizeof guest->from, "a process on this host");
    tow_list_append(&roster->visitors, &guest->link);
    roster->visitor_count++;
    tow_timer_start(roster->engine, &guest->deadline, roster->config->peer_timeout, on_deadline);
    tow_status status =
        tow_shake_begin(&guest->shake, roster, socket, door->local, on_letter, EPOLLIN);
    if (status != TOW_OK) {
        send_refusal(socket, status);
        turn_away(guest, tow_last_error());
    }
}

/* The analyzer cannot see that a visitor leaves the list before it is freed. */
// NOLINTBEGIN(clang-analyzer-unix.Malloc)
static visitor *find_loiterer(const tow_roster *roster)
{
    uint64_t now = tow_now();
    TOW_LIST_EACH (entry, &roster->visitors) {
        visitor *guest = TOW_OWNER(entry, visitor, link);
        if (now - guest->came_at > (guest->greeted ? GREETED_GRACE : SILENT_GRACE))
            return guest;
    }
    return NULL;
}

// NOLINTEND(clang-analyzer-unix.Malloc)

static int accept_on(const tow_door *door)
{
    return tow_socket_adopt(accept4(door->source.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

/* Out of descriptors, a caller would wait in the kernel's queue and never learn why. */
static void refuse_on_spare(const tow_door *door)
{
    tow_roster *roster = door->roster;
    tow_status status = tow_fail_errno("take another peer");
    tow_socket_close(&roster->spare);
    int socket = accept_on(door);
    if (socket >= 0) {
        send_refusal(socket, status);
        roster->refused_handshakes++;
        tow_log(roster->engine, TOW_LOG_WARNING, "%s", tow_last_error());
    } else if (errno != EAGAIN) {
        tow_doors_pause(roster);
    }
    tow_socket_close(&socket);
    tow_doors_keep_spare(roster);
}

void tow_door_admit(tow_source *source)
{
    const tow_door *door = TOW_OWNER(source, tow_door, source);
    tow_roster *roster = door->roster;
    for (int i = 0; i < ADMISSIONS_PER_TURN; i++) {
        bool full = roster->visitor_count == TOW_HANDSHAKES_MAX;
        visitor *loiterer = full ? find_loiterer(roster) : NULL;
        if (full && !loiterer) {
            tow_doors_pause(roster);
            return;
        }
        int socket = accept_on(door);
        if (socket < 0) {
            if (errno == EMFILE || errno == ENFILE)
                refuse_on_spare(door);
            else if (errno == ENOMEM || errno == ENOBUFS)
                tow_doors_pause(roster);
            return;
        }
        if (loiterer)
            turn_away(loiterer, "it lingered while others waited");
        receive(door, socket);
    }
}
