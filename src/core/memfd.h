/* Memory that processes share: sealed memfds, and passing their descriptors over Unix sockets.
 *
 * The seals fix a memfd's size, so that no process can shrink it and make another fault.
 * A failure sets errno. */
#ifndef TOW_CORE_MEMFD_H
#define TOW_CORE_MEMFD_H

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/stat.h>

/* Returns the descriptor, or -1. `more_seals` are added to those that fix the size. */
int tow_memfd_create(const char *name, size_t size, int more_seals);

/* Whether `fd` is a memfd that cannot shrink. If so, `*facts` are those of fstat(). */
bool tow_memfd_is_sealed(int fd, struct stat *facts);

/* Maps it for reading and writing, but not into forked children. NULL after a failure. */
void *tow_memfd_map(int fd, size_t size);

/* sendmsg(), with the descriptor `fd` unless that is -1. It raises no SIGPIPE. */
ssize_t tow_send_with_fd(int socket, struct msghdr message, int fd, int flags);

/* The values of `*fd` when no descriptor has come, and when this process had no room for it. */
enum { TOW_FD_NONE = -1, TOW_FD_LOST = -2 };

/* recv(), with at most one descriptor: the kernel closes any others that a sender adds. */
ssize_t tow_recv_with_fd(int socket, void *data, size_t size, int flags, int *fd);

#endif
