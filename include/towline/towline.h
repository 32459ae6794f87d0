/* towline: messages, regions, calls and collectives between processes, over shared memory, TCP and
 * RDMA.
 *
 * These rules hold for every header.
 *
 * Threads    Any function may be called from any thread, unless it says otherwise. None may be
 *            called from a signal handler.
 * Failures   A function that returns a status other than TOW_OK has started nothing and left its
 *            outputs untouched; tow_last_error() says why. A function that starts an op fails only
 *            with TOW_INVALID, TOW_NO_MEMORY, TOW_UNSUPPORTED (a kind of memory) or TOW_CLOSED (the
 *            object was inherited through fork). Every other failure ends the op.
 * Ownership  An object that comes through an output argument is the caller's, until it calls the
 *            matching release or destroy function; those accept NULL. Objects may be released in
 *            any order. A returned pointer is borrowed from the object that it was asked of.
 * Options    Option structs begin with their size, so that they can grow. Start from the _INIT
 *            macro, or pass NULL for the defaults.
 * fork       A child cannot use its parent's objects. It may release them and make its own. */
#ifndef TOWLINE_TOWLINE_H
#define TOWLINE_TOWLINE_H

#include <towline/array.h>
#include <towline/base.h>
#include <towline/call.h>
#include <towline/cuda.h>
#include <towline/directory.h>
#include <towline/doctor.h>
#include <towline/group.h>
#include <towline/log.h>
#include <towline/message.h>
#include <towline/node.h>
#include <towline/op.h>
#include <towline/peer.h>
#include <towline/queue.h>
#include <towline/region.h>
#include <towline/store.h>

#endif
