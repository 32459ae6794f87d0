/* Callbacks, for a program with an event loop of its own.
 *
 * A queue collects the callbacks of ops that have ended, from any number of nodes. Watch its
 * descriptor, and run the queue when that is readable. */
#ifndef TOWLINE_QUEUE_H
#define TOWLINE_QUEUE_H

#include <towline/base.h>

/* Runs inside tow_queue_run() with no lock held, so it may call any function but
 * tow_queue_destroy(). `op` is valid during the call, even if its owner has released it. */
typedef void (*tow_callback)(tow_op *op, void *context);

/* Fails with TOW_NO_MEMORY, TOW_LIMIT_EXCEEDED (descriptors) or TOW_SYSTEM. */
TOW_API tow_status tow_queue_create(tow_queue **queue);

/* Readable while callbacks are waiting. The queue owns it: only poll it. */
TOW_API int tow_queue_fd(const tow_queue *queue);

/* Runs the waiting callbacks on this thread, oldest first, and returns their number. Does not
 * wait. */
TOW_API size_t tow_queue_run(tow_queue *queue);

/* Callbacks that have not run by now never will. */
TOW_API void tow_queue_destroy(tow_queue *queue);

/* Has `queue` call `callback` once, after the op has ended, which it may have already. An op may
 * have several callbacks. Includes tow_node_hand_over(). Fails with TOW_NO_MEMORY. */
TOW_API tow_status tow_op_on_done(tow_op *op, tow_queue *queue, tow_callback callback,
                                  void *context);

#endif
