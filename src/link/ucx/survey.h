/* What UCX is and has, for the doctor. This header hides UCX's own. */
#ifndef TOW_LINK_UCX_SURVEY_H
#define TOW_LINK_UCX_SURVEY_H

#include "link/ucx/ucx.h"

typedef struct tow_ucx_release {
    unsigned major, minor, patch;
    const char *path; /* Lasts as long as the process. */
} tow_ucx_release;

/* Loads UCX as a link would. */
tow_status tow_ucx_identify(const tow_config *config, tow_ucx_release *release);

/* After that: lists what a link on `route` could use, as "tcp/eth0, rc_verbs/mlx5_0:1". It makes no
 * worker, so no port opens. */
tow_status tow_ucx_list_devices(tow_ucx *ucx, const tow_route *route, char *list, size_t capacity);

/* The RDMA ports that `interfaces` allows. */
typedef struct tow_rdma_ports {
    char active[768]; /* "mlx5_0:1,mlx5_1:1". These are the ones that a link asks UCX for. */
    char others[256]; /* "mlx5_0:2 is DOWN, mlx5_1:2 is INIT" */
} tow_rdma_ports;

void tow_ucx_list_ports(const tow_config *config, tow_rdma_ports *ports);
/* In any state, and whether or not a node may use them. */
bool tow_ucx_host_has_ports(void);

/* Whether this process may lock enough memory for UCX's own queues. Without that, verbs stall. */
bool tow_ucx_may_lock(void);

#define TOW_LOCK_SHORTAGE "`ulimit -l` allows less than the 128 MiB that RDMA needs to start"
#define TOW_LOCK_CURE                                                                              \
    "Run `ulimit -l unlimited` (Docker: --ulimit memlock=-1; systemd: LimitMEMLOCK=infinity)"

#endif
