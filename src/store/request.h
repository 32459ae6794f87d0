/* What can be asked of a store, what that does to a key, and the bytes that carry it to a server.
 * Nothing here waits, or knows of sockets or files.
 *
 * A request and its reply are one message each, with the tag TOW_STORE_TAG:
 *
 *     version  verb  present  0   key  expected  value   number     key  0   expected   value
 *        1      1       1     1    4      4        4       8        (the sizes come first)
 *
 *     version  status  0 0 0 0 0 0   number     a value, keys, or the text of a failure
 *        1       1          6          8
 *
 * Every version begins a message with its number, and refuses another with a reply of its own. */
#ifndef TOW_STORE_REQUEST_H
#define TOW_STORE_REQUEST_H

#include <towline/store.h>

#define TOW_STORE_TAG UINT64_C(0x65726f7473776f74) /* "towstore" */
#define TOW_LISTING_MAX ((size_t)64 << 20)

enum { TOW_STORE_VERSION = 1, TOW_REQUEST_HEAD = 24, TOW_REPLY_HEAD = 16, TOW_NUMBER_TEXT = 21 };

#define TOW_REQUEST_MAX (TOW_REQUEST_HEAD + TOW_KEY_MAX + 1 + 2 * TOW_VALUE_MAX)

/* A delete is a TOW_SET whose value is absent. */
typedef enum tow_store_opcode {
    TOW_GET = 1,
    TOW_SET,
    TOW_SWAP,
    TOW_ADD,
    TOW_KEYS
} tow_store_opcode;

typedef struct tow_store_request {
    tow_store_opcode opcode;
    const char *key;           /* For TOW_KEYS, the prefix. */
    tow_bytes expected, value; /* Absent if `data` is NULL. */
    int64_t number; /* TOW_ADD's amount; otherwise nanoseconds, to wait or for the key to live. */
} tow_store_request;

typedef struct tow_store_reply {
    tow_bytes bytes; /* Of TOW_GET and TOW_KEYS. */
    int64_t number;  /* TOW_ADD's sum, or 1 if TOW_SWAP stored its value. */
} tow_store_reply;

tow_status tow_store_request_check(const tow_store_request *request);

/* A key's value, and when it expires, by the store's clock. */
typedef struct tow_entry {
    tow_bytes value;
    uint64_t expiry;
} tow_entry;

typedef struct tow_update {
    bool made;
    tow_entry entry; /* Its value is borrowed, from the request or from `digits`. */
    char digits[TOW_NUMBER_TEXT];
} tow_update;

/* Computes the change that a TOW_SET, TOW_SWAP or TOW_ADD makes to the entry `current`. */
tow_status tow_store_request_apply(const tow_store_request *request, tow_entry current,
                                   uint64_t now, tow_update *change, tow_store_reply *reply);

/* Fills `head`, and describes the message as four parts. */
void tow_store_request_encode(const tow_store_request *request, uint8_t head[TOW_REQUEST_HEAD],
                              tow_buffer parts[4]);
void tow_reply_encode(tow_status status, int64_t number, uint8_t head[TOW_REPLY_HEAD]);

/* What they give points into `message`. A reply that tells of a failure gives that failure. */
tow_status tow_store_request_decode(tow_bytes message, tow_store_request *request);
tow_status tow_reply_decode(tow_bytes message, tow_store_reply *reply);

/* The copy is followed by a null byte. */
tow_status tow_bytes_copy(tow_bytes bytes, tow_bytes *copy);
bool tow_bytes_equal(tow_bytes a, tow_bytes b);

/* Adds a key to a listing that began as zeros. On failure it frees the listing. */
tow_status tow_listing_add(tow_bytes *listing, size_t *capacity, const char *key);

/* Checks the listing that a store has made, and replaces it with a sorted one. On failure it frees
 * the listing. */
tow_status tow_listing_sort(tow_bytes *listing, const char *prefix);

/* The key after `key`, or with NULL the first; NULL at the end. */
const char *tow_listing_next(tow_bytes listing, const char *key);

#endif
