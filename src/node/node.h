/* A node puts the layers together. Its memory lasts until the engine's last reference has gone. */
#ifndef TOW_NODE_NODE_H
#define TOW_NODE_NODE_H

#include "bulk/gpu/gpu_node.h"
#include "message/mailbox.h"
#include "region/region.h"

struct tow_node {
    tow_engine engine;
    tow_config config;
    tow_conn_manager cm;
    tow_mailbox mailbox;
    tow_gpu_node gpu;
    tow_regions regions;

    tow_list closers; /* Ops that wait for it to close. */
    tow_task last_step;
    bool finishing, finished;
};

#endif
