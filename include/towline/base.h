/* Statuses, buffers and the handles that the other headers share. */
#ifndef TOWLINE_BASE_H
#define TOWLINE_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define TOW_API extern "C" __attribute__((visibility("default")))
#else
#define TOW_API extern __attribute__((visibility("default")))
#endif

#define TOW_VERSION "0.1.0"

typedef struct tow_node tow_node;
typedef struct tow_listener tow_listener;
typedef struct tow_peer tow_peer;
typedef struct tow_op tow_op;
typedef struct tow_queue tow_queue;

/* X(code, value, name, meaning). The name is also that of the Python exception. */
#define TOW_STATUS_TABLE(X)                                                                        \
    X(TOW_OK, 0, "Ok", "Success.")                                                                 \
    X(TOW_PENDING, 1, "Pending", "The operation has not ended yet.")                               \
    X(TOW_INVALID, 2, "ValueError", "An argument or a setting is wrong.")                          \
    X(TOW_NO_MEMORY, 3, "MemoryError", "Memory ran out.")                                          \
    X(TOW_SYSTEM, 4, "Error", "The operating system or UCX reported a failure.")                   \
    X(TOW_PEER_LOST, 5, "PeerLost", "The peer died, fell silent or broke the connection.")         \
    X(TOW_PEER_CLOSED, 6, "PeerClosed", "The peer left in good order.")                            \
    X(TOW_CONNECT_ERROR, 7, "ConnectError", "A connection or a listener could not be set up.")     \
    X(TOW_AUTH_ERROR, 8, "AuthError", "The two nodes do not share a token.")                       \
    X(TOW_TIMEOUT, 9, "Timeout", "The operation's time ran out.")                                  \
    X(TOW_CANCELLED, 10, "Cancelled", "The operation was cancelled.")                              \
    X(TOW_CLOSED, 11, "Closed", "The object was closed on this side.")                             \
    X(TOW_TRUNCATED, 12, "Truncated", "The message is longer than the buffer, and stays queued.")  \
    X(TOW_NOT_FOUND, 13, "NotFound", "Nothing has that name.")                                     \
    X(TOW_OUT_OF_BOUNDS, 14, "OutOfBounds", "A block lies outside its buffer.")                    \
    X(TOW_ACCESS_DENIED, 15, "AccessDenied", "The owner does not allow that access.")              \
    X(TOW_LIMIT_EXCEEDED, 16, "LimitExceeded", "A limit of towline or of the system was reached.") \
    X(TOW_MISMATCH, 17, "Mismatch", "The two sides disagree on what to do.")                       \
    X(TOW_REMOTE_ERROR, 18, "RemoteError", "The other side's handler failed.")                     \
    X(TOW_UNSUPPORTED, 19, "Unsupported", "This build or this machine cannot do that.")

typedef enum tow_status {
#define TOW_STATUS_CODE(code, value, name, meaning) code = (value),
    TOW_STATUS_TABLE(TOW_STATUS_CODE)
#undef TOW_STATUS_CODE
} tow_status;

/* The version of the library that is loaded. */
TOW_API const char *tow_version(void);

/* The name of `status` in the table above. */
TOW_API const char *tow_status_name(tow_status status);

/* The cause and the cure of this thread's last failed call. Valid until its next one. */
TOW_API const char *tow_last_error(void);

/* Reads a size such as "4096", "64MiB", "1.5 gb" or "8k". KiB, MiB, GiB, TiB and the bare letters
 * are powers of 1024; kB, MB, GB and TB are powers of 1000. Fails with TOW_INVALID. */
TOW_API tow_status tow_parse_size(const char *text, uint64_t *size);

typedef enum tow_memory {
    TOW_MEMORY_HOST = 0,
    TOW_MEMORY_CUDA = 1, /* See cuda.h. */
} tow_memory;

/* One contiguous piece of memory. An array of them is one scattered buffer, which may mix host
 * memory with that of one GPU. */
typedef struct tow_buffer {
    void *data;
    size_t size;
    tow_memory memory;
    int device;  /* Which GPU; 0 for host memory. */
    void *ready; /* NULL, or a CUDA event that comes first. It is borrowed like the memory. */
} tow_buffer;

/* The most pieces in one scattered buffer. */
#define TOW_MAX_PARTS ((size_t)1 << 20)

static inline tow_buffer tow_host_buffer(const void *data, size_t size)
{
    tow_buffer buffer = {(void *)data, size, TOW_MEMORY_HOST, 0, NULL};
    return buffer;
}

/* One entry of tow_node_stats() or tow_peer_stats(). `name` is static. */
typedef struct tow_counter {
    const char *name;
    uint64_t value;
} tow_counter;

#endif
