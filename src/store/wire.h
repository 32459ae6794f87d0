/* The bytes of a TCP store's calls. Nothing here waits, or knows of sockets.
 *
 * A call to TOW_STORE_CALL carries one or more requests, end to end. The first three numbers are
 * the sizes of the key, the expected value and the value:
 *
 *     key  expected  value   opcode  present  0 0   number     key  0   expected   value
 *      4      4        4       1        1      2      8
 *
 * Its reply carries one answer for each request, or else a single failure with its text:
 *
 *     size  status  present  0 0   number     bytes
 *      4      1        1      2      8
 *
 * There is no version, since nodes of different versions refuse each other when they connect. */
#ifndef TOW_STORE_WIRE_H
#define TOW_STORE_WIRE_H

#include "store/request.h"

#define TOW_STORE_CALL "towline.store"

/* The caller frees `message->data`. With a `status` other than TOW_OK, the second function encodes
 * that failure and this thread's last error. */
tow_status tow_store_requests_encode(const tow_store_request *requests, size_t count,
                                     tow_bytes *message);
tow_status tow_store_replies_encode(tow_status status, const tow_store_reply *replies, size_t count,
                                    tow_bytes *message);

/* The requests borrow from `message`, and have not been checked. The caller frees the array. */
tow_status tow_store_requests_decode(tow_bytes message, tow_store_request **requests,
                                     size_t *count);

/* Fills `replies`, which begin as zeros, or returns the failure that the message carries. The
 * caller frees their bytes in either case. */
tow_status tow_store_replies_decode(tow_bytes message, const tow_store_request *requests,
                                    size_t count, tow_store_reply *replies);

#endif
