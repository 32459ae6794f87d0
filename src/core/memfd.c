#include "core/memfd.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef union cmsg_buffer {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} cmsg_buffer;

int tow_memfd_create(const char *name, size_t size, int more_seals)
{
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || (ftruncate(fd, (off_t)size) == 0 &&
                   fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | more_seals) == 0))
        return fd;
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}

bool tow_memfd_is_sealed(int fd, struct stat *facts)
{
    int seals = fcntl(fd, F_GET_SEALS);
    return seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(fd, facts) == 0;
}

void *tow_memfd_map(int fd, size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, size, MADV_DONTFORK);
    return memory;
}

ssize_t tow_send_with_fd(int socket, struct msghdr message, int fd, int flags)
{
    cmsg_buffer control = {.bytes = {0}};
    if (fd >= 0) {
        control.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    return sendmsg(socket, &message, flags | MSG_NOSIGNAL);
}

ssize_t tow_recv_with_fd(int socket, void *data, size_t size, int flags, int *fd)
{
    cmsg_buffer control = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){data, size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof *fd)};
    ssize_t count = recvmsg(socket, &message, flags | MSG_CMSG_CLOEXEC);
    if (control.header.cmsg_type == SCM_RIGHTS && control.header.cmsg_len == CMSG_LEN(sizeof *fd))
        memcpy(fd, CMSG_DATA(&control.header), sizeof *fd);
    else
        *fd = message.msg_flags & MSG_CTRUNC ? TOW_FD_LOST : TOW_FD_NONE;
    return count;
}
