/* A node puts the layers together. Its memory lasts until the engine's last reference has gone. */
#ifndef TOW_NODE_NODE_H
#define TOW_NODE_NODE_H

#include "bulk/gpu/gpu_node.h"
#include "message/mailbox.h"
#include "node/inspect.h"
#include "node/trace.h"
#include "region/region.h"

struct tow_node {
    tow_engine engine;
    tow_config config;
    tow_conn_manager cm;
    tow_mailbox mailbox;
    tow_gpu_node gpu;
    tow_regions regions;
    tow_inspector inspector;

    tow_list closers; /* Ops that wait for it to close. */
    tow_task last_step;
    bool finishing, finished;
};

enum { TOW_NODE_COUNTERS_MAX = 48 };

/* tow_node_stats(), for a caller that has the lock. */
size_t tow_node_count(tow_node *node, tow_counter counters[TOW_NODE_COUNTERS_MAX]);

#endif
