/* Stands in for process_vm_readv() and process_vm_writev(), so that an address from the input is
 * never followed. Our own side of each copy is touched, for AddressSanitizer to judge. */
#include "rig.h"

#include <errno.h>
#include <sys/uio.h>

int neighbour_error;

ssize_t __wrap_process_vm_readv(pid_t pid, const struct iovec *local, size_t locals,
                                const struct iovec *remote, size_t remotes, size_t flags)
{
    (void)pid, (void)flags;
    size_t wanted = 0, offered = 0;
    for (size_t i = 0; i < locals; i++) {
        memset(local[i].iov_base, 0, local[i].iov_len); /* Which makes its key 0. */
        wanted += local[i].iov_len;
    }
    for (size_t i = 0; i < remotes; i++)
        offered += remote[i].iov_len;
    REQUIRE(wanted == offered);
    errno = neighbour_error;
    return neighbour_error ? -1 : (ssize_t)wanted;
}

ssize_t __wrap_process_vm_writev(pid_t pid, const struct iovec *local, size_t locals,
                                 const struct iovec *remote, size_t remotes, size_t flags)
{
    static char sink[1 << 20];
    (void)pid, (void)flags;
    size_t given = 0, room = 0;
    for (size_t i = 0; i < locals; i++) {
        REQUIRE(local[i].iov_len <= sizeof sink);
        memcpy(sink, local[i].iov_base, local[i].iov_len);
        given += local[i].iov_len;
    }
    for (size_t i = 0; i < remotes; i++)
        room += remote[i].iov_len;
    REQUIRE(given == room);
    errno = neighbour_error;
    return neighbour_error ? -1 : (ssize_t)given;
}
