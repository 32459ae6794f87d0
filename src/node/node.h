/* A node puts the layers together. Its memory lasts until the engine's last reference has gone. */
#ifndef TOW_NODE_NODE_H
#define TOW_NODE_NODE_H

#include "message/mailbox.h"
#include "region/region.h"

struct tow_node {
    tow_engine engine;
    tow_config config;
    tow_mailbox mailbox;
    tow_regions regions;

    tow_list closers; /* Ops that wait for it to close. */
    tow_task last_step;
    bool finishing, finished;
};

#endif
