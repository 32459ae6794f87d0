/* What can be asked of a store, and what that does to a key. Nothing here waits, or knows of
 * sockets or files. */
#ifndef TOW_STORE_REQUEST_H
#define TOW_STORE_REQUEST_H

#include <towline/store.h>

#define TOW_LISTING_MAX ((size_t)64 << 20)

enum { TOW_NUMBER_TEXT = 21 };

/* A delete is a TOW_SET whose value is absent. */
typedef enum tow_store_opcode {
    TOW_GET = 1,
    TOW_SET,
    TOW_SWAP,
    TOW_ADD,
    TOW_KEYS
} tow_store_opcode;

static inline bool tow_store_opcode_reads(tow_store_opcode opcode)
{
    return opcode == TOW_GET || opcode == TOW_KEYS;
}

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

/* Frees the bytes of each reply, and makes it zeros again. */
void tow_store_replies_clear(tow_store_reply *replies, size_t count);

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
