/* Finding out why a collective has stalled. */
#ifndef TOW_COLLECTIVE_STALL_CHECK_H
#define TOW_COLLECTIVE_STALL_CHECK_H

#include "collective/coll_op.h"
#include "collective/conn.h"

/* Returns whether any collective is pending. */
bool tow_stall_check_tick(tow_group *group);
void tow_stall_check_on_ask(tow_conn *conn, const tow_frame *frame, const void *payload,
                            size_t size);
void tow_stall_check_on_answer(tow_conn *conn, const tow_frame *frame);
/* Writes which rank `coll` waits for, and returns whether it knows one. */
bool tow_stall_check_blame(const tow_coll_op *coll, char *text, size_t capacity);

#endif
