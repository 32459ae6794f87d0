/* A node: one end of any number of connections, with its listeners and its background thread. */
#ifndef TOWLINE_NODE_H
#define TOWLINE_NODE_H

#include <towline/op.h>

#define TOW_TOKEN_MAX 1024

/* A field left at NULL, 0 or a blank text is read from the variable TOWLINE_<FIELD>, and otherwise
 * has the default given here. Lists are separated by commas or spaces. The node copies what it
 * keeps. */
typedef struct tow_node_options {
    size_t size;
    const char *token;         /* Peers must prove it; default that of tow_user_token(). */
    const char *interfaces;    /* Network interfaces and RDMA devices; default all. */
    const char *transports;    /* Of shm, tcp, rdma and cuda; default all that work. */
    double peer_timeout;       /* Seconds of silence after which a peer is lost; default 10. */
    uint64_t unexpected_limit; /* Bytes held for messages that await a receive; default 256 MiB. */
    const char *ucx;           /* UCX's settings for RDMA, "NAME=value;NAME=value". */
    const char *ucx_fallback;  /* A libucp to load if the system has none. It has no variable. */
    int allow_anyone; /* 1 accepts peers that prove nothing, and -1 (the default) does not. */
    /* 1 sends all that leaves the host over TLS, and never over RDMA. -1 (the default) does that
     * only with peers that ask. With 1 and no OpenSSL 3, a node fails with TOW_UNSUPPORTED. */
    int encrypt;
    /* "7000" or "7000-7015": the first free port of these is that of the node's address, or of a
     * listener with port 0. Default any, as is "0". */
    const char *port;
    /* "host" or "host:port" by which others reach this node, which its address and its listeners
     * then give. The port stands for the first of `port`, and those after it for the rest. */
    const char *advertise;
} tow_node_options;

#define TOW_NODE_OPTIONS_INIT                                                                      \
    {sizeof(tow_node_options), NULL, NULL, NULL, 0, 0, NULL, NULL, 0, 0, NULL, NULL}

/* Gives the token in the user's token file, which it makes if there is none: towline/token in
 * XDG_CONFIG_HOME, or else in ~/.config. A node that was given no token does the same when it first
 * listens, connects or gives its address, and goes on without a token if that fails.
 * Fails with TOW_AUTH_ERROR, TOW_NO_MEMORY, TOW_LIMIT_EXCEEDED or TOW_SYSTEM. */
TOW_API tow_status tow_user_token(char token[TOW_TOKEN_MAX + 1]);

/* Starts a node and its thread. It opens no port and does not load UCX. It answers
 * `towline inspect` on a Unix socket, to its own user only.
 * Fails with TOW_INVALID, TOW_NO_MEMORY, TOW_LIMIT_EXCEEDED or TOW_SYSTEM. */
TOW_API tow_status tow_node_create(const tow_node_options *options, tow_node **node);

/* Closes every listener, and every peer as tow_peer_close() does; takes TOW_ABORT and TOW_AT_EXIT.
 * Pending accepts, connects and receives end with TOW_CLOSED. May be called again.
 * The op reports a loss as tow_node_flush() does, with TOW_PEER_LOST or TOW_TIMEOUT. */
TOW_API tow_status tow_node_close(tow_node *node, const tow_op_options *options, tow_op **op);

/* Closes the node and drops the caller's reference. It waits for as long as bytes move. A silent
 * peer gets peer_timeout if something is on its way to or from it, and otherwise less than a
 * second. Losses that the program has not been told of are written to standard error. Every op of
 * the node has ended on return. Its peers, listeners and ops stay valid until released. */
TOW_API void tow_node_destroy(tow_node *node);

/* Listens on "host:port", "[v6]:port", ":port" (every interface), "host" or "unix:/path". Port 0
 * picks one. NULL is "127.0.0.1:0", which is for this host alone: the options `port` and
 * `advertise` do not apply to port 0 on loopback. A host name is looked up in the call. The
 * listener lasts until it or its node is closed, whether or not it is released. Fails with
 * TOW_INVALID, TOW_CONNECT_ERROR, TOW_LIMIT_EXCEEDED, TOW_NO_MEMORY or TOW_CLOSED. If the port is
 * in use, that is TOW_CONNECT_ERROR, and errno is set to EADDRINUSE. */
TOW_API tow_status tow_node_listen(tow_node *node, const char *address, tow_listener **listener);

/* Gives bytes that are enough to connect to this node, and makes it reachable on its interfaces
 * (on loopback alone, if that is where all its listeners are). They hold a secret that stands in
 * for the token between nodes that were given none. Borrowed from the node; the same on every call.
 * Fails like tow_node_listen(). */
TOW_API tow_status tow_node_address(tow_node *node, const void **address, size_t *size);

/* Starts connecting to the listener at "host:port", "tcp://host:port" or "unix:/path"; takes
 * TOW_RETRY. tow_op_peer() gives the peer, which the other node has by then. The op may end with
 * TOW_CONNECT_ERROR, TOW_AUTH_ERROR, TOW_LIMIT_EXCEEDED, TOW_UNSUPPORTED, TOW_TIMEOUT,
 * TOW_CANCELLED or TOW_CLOSED. */
TOW_API tow_status tow_node_connect(tow_node *node, const char *target,
                                    const tow_op_options *options, tow_op **op);

/* The same, to the node that tow_node_address() described. Damaged bytes are TOW_INVALID. */
TOW_API tow_status tow_node_connect_address(tow_node *node, const void *address, size_t size,
                                            const tow_op_options *options, tow_op **op);

/* Starts waiting for the oldest peer that connected to this node and was not accepted yet, even if
 * it has left since. tow_op_peer() gives it. Once 4096 wait, those that have left and of which no
 * message is held are forgotten, oldest first. */
TOW_API tow_status tow_node_accept(tow_node *node, const tow_op_options *options, tow_op **op);

/* Gives an op that stands for one which cannot start yet, such as a call to a peer that is still
 * connecting. It stays pending, also past the node's close, until it is cancelled, times out or is
 * given to tow_op_resolve(). */
TOW_API tow_status tow_node_promise(tow_node *node, const tow_op_options *options, tow_op **op);

/* Gives an op for work that the program does itself, like MPI's generalized request. Only
 * tow_op_complete() ends it, also past the node's close. Errors call it by `name`.
 *
 * A cancel or a timeout of `*op` ends `*stopping` with TOW_OK, which asks the program to stop that
 * work. So does tow_op_complete(). The caller releases both. */
TOW_API tow_status tow_node_custom_op(tow_node *node, const char *name,
                                      const tow_op_options *options, tow_op **op,
                                      tow_op **stopping);

/* The node's peer_timeout in seconds, from its options, the environment or the default. */
TOW_API double tow_node_peer_timeout(const tow_node *node);

/* Returns the number of live peers, and stores up to `capacity` of them, oldest first. The caller
 * releases those that were stored. */
TOW_API size_t tow_node_peers(tow_node *node, tow_peer **peers, size_t capacity);

/* Says that this thread has stopped waiting, spinning and polling, so that the background thread
 * takes over now. Without it, that happens within two milliseconds. */
TOW_API void tow_node_hand_over(tow_node *node);

/* Returns the number of counters, and stores up to `capacity` of them. */
TOW_API size_t tow_node_stats(tow_node *node, tow_counter *counters, size_t capacity);

typedef struct tow_pending {
    const char *kind; /* Static: "send", "recv", "flush", "connect", "accept", "close", ... */
    char peer[64];    /* Empty when the op has none. */
    uint64_t tag;     /* A send's or a receive's. */
    uint64_t mask;    /* The bits of `tag` that count; 0 for an op without a tag. */
    uint64_t size;    /* Of the buffer. */
    double age;       /* Seconds. */
} tow_pending;

/* Returns the number of pending ops, and describes up to `capacity` of them, oldest first. */
TOW_API size_t tow_node_pending(tow_node *node, tow_pending *pending, size_t capacity);

/* "host:port", its host (without brackets) and its port. On a wildcard, the host is that of an
 * interface which others can reach. With `advertise`, they are what that says. A Unix socket has
 * "unix:/path", its path and 0. */
TOW_API const char *tow_listener_address(const tow_listener *listener);
TOW_API const char *tow_listener_host(const tow_listener *listener);
TOW_API uint16_t tow_listener_port(const tow_listener *listener);

/* What the listener is bound to, such as "0.0.0.0:7000", whatever it advertises. */
TOW_API const char *tow_listener_local_address(const tow_listener *listener);

/* Frees the port, before it returns. Peers that came through it stay. May be called again. */
TOW_API tow_status tow_listener_close(tow_listener *listener, const tow_op_options *options,
                                      tow_op **op);

/* One pointer for the program's own use, NULL at first. The program orders its uses of it. */
TOW_API void tow_listener_set_context(tow_listener *listener, void *context);
TOW_API void *tow_listener_context(const tow_listener *listener);

TOW_API tow_listener *tow_listener_retain(tow_listener *listener);
TOW_API void tow_listener_release(tow_listener *listener);

#endif
