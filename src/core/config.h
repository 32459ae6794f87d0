/* A node's options, merged with the environment and checked. */
#ifndef TOW_CORE_CONFIG_H
#define TOW_CORE_CONFIG_H

#include "core/text.h"

#include <sys/types.h>
#include <towline/node.h>

/* These values travel in the handshake. */
enum {
    TOW_USE_SHM = 1 << 0,
    TOW_USE_TCP = 1 << 1,
    TOW_USE_RDMA = 1 << 2,
    TOW_USE_CUDA = 1 << 3,
    TOW_USE_NETWORK = TOW_USE_TCP | TOW_USE_RDMA,
    TOW_USE_ALL = TOW_USE_SHM | TOW_USE_NETWORK | TOW_USE_CUDA,
};

typedef enum tow_single_copy {
    TOW_SINGLE_COPY_AUTO,   /* Opens the process to its launcher's descendants, if it has one. */
    TOW_SINGLE_COPY_ON,     /* Opens it to every process of its user. */
    TOW_SINGLE_COPY_STRICT, /* Only where it needs no PR_SET_PTRACER. */
    TOW_SINGLE_COPY_OFF,
} tow_single_copy;

/* Both are 0 for any port. */
typedef struct tow_port_range {
    uint16_t first, last;
} tow_port_range;

/* A text that is NULL was not given. */
typedef struct tow_config {
    char *token, *token_path; /* The path is set if the token is not. */
    char *interfaces, *ucx, *ucx_library, *ucx_fallback;
    char *advertise;
    tow_port_range ports;
    unsigned transports;
    uint64_t peer_timeout, unexpected_limit;
    tow_single_copy single_copy;
    pid_t launcher; /* TOWLINE_LAUNCHER_PID, or 0. It need not be an ancestor any more. */
    bool allow_anyone, encrypt;
    char *openssl_library;
    char *trace_folder;
    int echo_level; /* TOWLINE_LOG, or 0. */
} tow_config;

/* The caller frees `config`, also after a failure. */
tow_status tow_config_read(const tow_node_options *options, tow_config *config);
void tow_config_free(tow_config *config);

/* Whether `interfaces` lets the node use that interface, or that RDMA port ("mlx5_0:1"). */
bool tow_config_allows(const tow_config *config, const char *device);

#endif
