/* A real node with no thread of its own, and a program that uses it as the input says.
 *
 * Each buffer is freed as soon as its op has ended, so AddressSanitizer sees any later touch. */
#ifndef TESTS_FUZZ_RIG_H
#define TESTS_FUZZ_RIG_H

#include "input.h"
#include "node/node.h"

/* The rig expects the engine's lock not to be held. */
extern tow_node *rig_node;

void rig_start(input *in);

/* Makes a peer of an attached link, under the lock. The rig keeps a reference. */
tow_peer *rig_add_peer(tow_link *link, bool called_us);

/* Serves descriptors, pollers and I/O requests until they are idle, or for a few turns. */
void rig_drive(void);

/* Does one thing that a program or the passing of time could do. */
void rig_act(input *in, tow_peer *peer);

/* Aborts the node, and requires that every op has ended and nothing is left. */
void rig_finish(void);

/* The oldest transfer that the link expects, or NULL. */
tow_transfer *rig_inbound(const tow_link *link);

/* For stand-in links. One that `clings` keeps a stopped transfer until rig_let_go(). */
bool rig_stop(tow_link *link, tow_transfer *transfer, bool clings);
void rig_let_go(tow_link *link);

/* Touches the buffer of every transfer that the link may still have. */
void rig_touch_transfers(const tow_link *link);

/* The errno with which every copy in process_vm.c fails, or 0. */
extern int neighbour_error;

/* Mostly 0, and sometimes one too many. */
uint32_t take_space(input *in);

/* A frame that is likely to mean something, or any other. The payload lasts until the next call. */
tow_frame take_frame(const tow_peer *peer, input *in, tow_span *payload);

/* What a peer sends first, for inputs that do not want to spell it out. */
extern const tow_frame opening_frames[2];

#endif
