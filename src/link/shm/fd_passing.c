/* Passing a file descriptor over the link's socket, with a byte that counts as a doorbell. */
#include "core/memfd.h"
#include "link/shm/state.h"

static void expect(tow_link *link)
{
    ((tow_shm_link *)link)->expects_fd = true;
}

static void send_fd(tow_link *link, int fd)
{
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1};
    tow_send_with_fd(((tow_shm_link *)link)->socket.fd, message, fd, MSG_DONTWAIT);
}

ssize_t tow_shm_recv_with_fd(tow_shm_link *shm, void *data, size_t size)
{
    int fd;
    ssize_t count = tow_recv_with_fd(shm->socket.fd, data, size, MSG_DONTWAIT, &fd);
    if (fd >= 0) {
        shm->received_fd = fd;
        shm->expects_fd = false;
    }
    return count;
}

/* This reads doorbells too, and so answers them. An end-of-file stays for the socket's source. */
static int take(tow_link *link)
{
    tow_shm_link *shm = (tow_shm_link *)link;
    char rings[256];
    while (shm->expects_fd && tow_shm_recv_with_fd(shm, rings, sizeof rings) > 0)
        continue;
    tow_poller_disarm(link->engine, &shm->poller);
    int fd = shm->received_fd;
    shm->received_fd = -1;
    shm->expects_fd = false;
    return fd;
}

const tow_fd_passing_methods tow_shm_fd_passing = {expect, send_fd, take};
