/* One handle for several regions of a peer, laid end to end. */
#ifndef TOW_REGION_CONCAT_H
#define TOW_REGION_CONCAT_H

#include "region/lookup.h"

/* The index of the last member that starts at or before `offset`. Takes no lock. */
size_t tow_concat_member_at(const tow_remote *concat, uint64_t offset);

/* The region that holds byte `*offset` of any handle. `*offset` then counts from its start. */
static inline tow_remote *tow_remote_locate(tow_remote *remote, uint64_t *offset)
{
    if (!remote->members)
        return remote;
    const tow_concat_member *member = &remote->members[tow_concat_member_at(remote, *offset)];
    *offset -= member->start;
    return member->remote;
}

#endif
