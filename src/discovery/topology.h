/* What a member's record says of its host. */
#ifndef TOW_DISCOVERY_TOPOLOGY_H
#define TOW_DISCOVERY_TOPOLOGY_H

#include "core/config.h"

#include <towline/store.h>

/* Describes this host as JSON. `sysfs` is "/sys" except in tests. */
tow_status tow_topology_describe(const char *sysfs, const tow_config *config, tow_bytes *json);

#endif
