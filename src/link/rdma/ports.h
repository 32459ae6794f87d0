/* The host's RDMA ports and its limit on locked memory, as the kernel reports them. */
#ifndef TOW_LINK_RDMA_PORTS_H
#define TOW_LINK_RDMA_PORTS_H

#include "core/config.h"

/* The ports that a node's settings allow. */
typedef struct tow_rdma_ports {
    char active[768]; /* "mlx5_0:1,mlx5_1:1". A link asks UCX for exactly these. */
    char others[256]; /* "mlx5_0:2 is DOWN, mlx5_1:2 is INIT" */
} tow_rdma_ports;

void tow_rdma_list_ports(const tow_config *config, tow_rdma_ports *ports);

/* Whether the node's transports include RDMA, and a port that it may use is active. */
bool tow_rdma_is_usable(const tow_config *config);

/* Whether the host has any port, whatever its state and the node's settings are. */
bool tow_rdma_host_has_ports(void);

/* Whether this process may lock enough memory for UCX's own queues. Without that, verbs stall. */
bool tow_rdma_may_lock(void);

#define TOW_LOCK_SHORTAGE "`ulimit -l` allows less than the 128 MiB that RDMA needs to start"
#define TOW_LOCK_CURE                                                                              \
    "Run `ulimit -l unlimited` (Docker: --ulimit memlock=-1; systemd: LimitMEMLOCK=infinity)"

#endif
