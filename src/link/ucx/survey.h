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

/* Whether the host has an RDMA port that a link would ask UCX for. */
bool tow_ucx_sees_rdma(const tow_config *config);

#endif
