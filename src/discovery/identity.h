/* Who a member is. The parts of a directory read it, and nothing changes it after the join. */
#ifndef TOW_DISCOVERY_IDENTITY_H
#define TOW_DISCOVERY_IDENTITY_H

#include "discovery/record.h"
#include "peer/peer.h"

#define TOW_DIRECTORY_CLOSED_TEXT "this directory or its node was closed: join again"

typedef struct tow_identity {
    tow_conn_manager *cm;
    char scope[TOW_MEMBER_NAME_MAX + 1], name[TOW_MEMBER_NAME_MAX + 1];
    tow_record record; /* Without metadata. Its topology is allocated. */
} tow_identity;

#endif
