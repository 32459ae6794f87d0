/* UCX's version and devices, for the doctor. This header hides UCX's own. */
#ifndef TOW_LINK_UCX_SURVEY_H
#define TOW_LINK_UCX_SURVEY_H

#include "link/ucx/ucx.h"

typedef struct tow_ucx_release {
    unsigned major, minor, patch;
    const char *path; /* Lasts as long as the process. */
} tow_ucx_release;

/* Loads UCX as a link would. */
tow_status tow_ucx_identify(const tow_config *config, tow_ucx_release *release);

/* Call it after that. It lists what a link could use, as "rc_verbs/mlx5_0:1, ud_verbs/mlx5_0:1". */
tow_status tow_ucx_list_devices(tow_ucx *ucx, char *list, size_t capacity);

#endif
