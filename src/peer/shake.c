#include "peer/shake.h"

#include "link/local/local.h"

#include <errno.h>
#include <stdalign.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct one_descriptor {
    alignas(struct cmsghdr) char bytes[CMSG_SPACE(sizeof(int))];
} one_descriptor;

static bool is_same_user(int socket)
{
    /* Every user that our user namespace does not map is shown as this one. */
    const uid_t unmapped = 65534;
    struct ucred theirs;
    socklen_t size = sizeof theirs;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &theirs, &size) == 0 &&
           theirs.uid == geteuid() && theirs.uid != unmapped;
}

tow_status tow_shake_begin(tow_shake *shake, tow_roster *roster, int socket, bool local,
                           void (*ready)(tow_source *), uint32_t events)
{
    memset(shake, 0, offsetof(tow_shake, letter));
    shake->roster = roster;
    shake->source = (tow_source){socket, ready};
    shake->local = local;
    shake->segment = -1;
    shake->our_policy =
        tow_auth_policy(&roster->auth, roster->config, local && is_same_user(socket));
    shake->transcript = tow_transcript_begin(local);
    return tow_source_watch(roster->engine, &shake->source, events);
}

void tow_shake_end(tow_shake *shake)
{
    tow_source_stop(shake->roster->engine, &shake->source);
    tow_socket_close(&shake->source.fd);
    tow_socket_close(&shake->segment);
    if (shake->link)
        shake->link->methods->discard(shake->link);
    shake->link = NULL;
}

static void keep_descriptor(tow_shake *shake, struct msghdr *message)
{
    struct cmsghdr *control = CMSG_FIRSTHDR(message);
    if (control && control->cmsg_type == SCM_RIGHTS && control->cmsg_len == CMSG_LEN(sizeof(int))) {
        tow_socket_close(&shake->segment);
        memcpy(&shake->segment, CMSG_DATA(control), sizeof(int));
    } else if (message->msg_flags & MSG_CTRUNC) {
        shake->segment_lost = true;
    }
}

tow_reading tow_shake_read(tow_shake *shake)
{
    size_t missing;
    tow_reading reading;
    while ((reading = tow_letter_check(&shake->letter, shake->filled, &missing)) == TOW_READ_PART) {
        one_descriptor control;
        struct iovec into = {(char *)&shake->letter + shake->filled, missing};
        struct msghdr message = {.msg_iov = &into,
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = CMSG_LEN(sizeof(int))};
        ssize_t count = recvmsg(shake->source.fd, &message, MSG_CMSG_CLOEXEC);
        if (count < 0 && (errno == EAGAIN || errno == EINTR))
            return TOW_READ_PART;
        if (count <= 0)
            return TOW_READ_ENDED;
        keep_descriptor(shake, &message);
        shake->filled += (size_t)count;
    }
    shake->filled = 0;
    return reading;
}

bool tow_letter_send(int socket, const tow_greeting *greeting, const void *tail, int segment)
{
    one_descriptor control = {0};
    struct iovec parts[] = {{(void *)greeting, sizeof *greeting},
                            {(void *)tail, greeting->tail_size}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = TOW_COUNT(parts)};
    if (segment >= 0) {
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *header = CMSG_FIRSTHDR(&message);
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        header->cmsg_len = CMSG_LEN(sizeof segment);
        memcpy(CMSG_DATA(header), &segment, sizeof segment);
    }
    ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL);
    return sent == (ssize_t)(sizeof *greeting + greeting->tail_size);
}

tow_status tow_shake_prepare(tow_shake *shake, const tow_greeting *theirs)
{
    tow_roster *roster = shake->roster;
    unsigned common = roster->config->transports & theirs->transports;
    if (!(common & (shake->local ? TOW_USE_SHM : TOW_USE_NETWORK)))
        return tow_fail(TOW_CONNECT_ERROR,
                        "the two nodes' transports have nothing in common that reaches from one to "
                        "the other. Allow tcp on both, or shm if they share a host");
    if (shake->local)
        return tow_local_prepare(roster->engine, roster->config, &shake->segment, &shake->link);
    tow_place ours;
    char interface[IF_NAMESIZE];
    if (!tow_socket_end(shake->source.fd, true, &ours))
        return tow_fail_errno("learn a socket's address");
    tow_status status = tow_place_interface(&ours, interface);
    if (status != TOW_OK)
        return status;
    tow_route route = {interface, ours.any.sa_family == AF_INET6, tow_place_is_loopback(&ours),
                       common, theirs->instance};
    return tow_ucx_prepare(&roster->ucx, &route, &shake->link);
}

tow_status tow_shake_conclude(tow_shake *shake, const tow_meeting *meeting, tow_peer **peer)
{
    tow_link *link = shake->link;
    tow_peer *made = calloc(1, shake->roster->service->peer_size);
    if (!made)
        return tow_fail_memory();
    tow_source_stop(shake->roster->engine, &shake->source);
    tow_status status = link->methods->attach(link, shake->source.fd, shake->letter.tail,
                                              shake->letter.head.tail_size);
    if (status != TOW_OK) {
        free(made);
        return status;
    }
    shake->link = NULL;
    shake->source.fd = -1;
    tow_peer_begin(made, shake->roster, link, meeting);
    *peer = made;
    return TOW_OK;
}
