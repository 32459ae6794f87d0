/* OpenSSL never sees the socket. It reads from `in` and writes to `out`, through a BIO of ours, so
 * that one system call moves many records.
 *
 * 1. `mutex` is held around each call on `ssl`, which is for one record at most, and never during a
 *    system call. So neither direction waits long for the other.
 * 2. `in` is the reader's and `out` is the writer's. An alert that OpenSSL writes during a read is
 *    therefore dropped: the socket is about to be closed anyway.
 * 3. The BIO takes all that is written, so OpenSSL never asks for a write to be repeated. */
#include "link/tls/tls.h"

#include "core/list.h"
#include "core/status.h"
#include "link/tls/library.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum {
    RECORD_MAX = TOW_SSL3_RT_MAX_PLAIN_LENGTH,
    CAPACITY_MIN = 4 << 10,
    BATCH = 256 << 10, /* For one system call. It stays in a core's cache on its way. */
    /* AES-GCM is safe for about 2^24 full records under one key (RFC 8446, section 5.5). */
    RECORDS_PER_KEY = 1 << 14,
};

/* The bytes from `start` to `end` are in use. */
typedef struct records {
    char *bytes;
    size_t start, end, capacity;
} records;

struct tow_tls {
    int socket;
    struct ssl_st *ssl;
    pthread_mutex_t mutex;
    bool writing; /* The call on `ssl` is the writer's, or the handshake's. */
    const char *identity, *reason;
    tow_tls_key key;

    records in;
    bool filled;        /* The last recv() filled `in`. */
    bool starved;       /* The last call on `ssl` found `in` empty. */
    bool has_plaintext; /* OpenSSL may hold the rest of a record. */
    int read_error;

    records out;
    unsigned records_under_key;
};

static struct ssl_ctx_st *context;
static struct bio_method_st *bio_method;

static size_t buffered(const records *buffer)
{
    return buffer->end - buffer->start;
}

static void consume(records *buffer, size_t size)
{
    buffer->start += size;
    if (buffer->start == buffer->end)
        buffer->start = buffer->end = 0;
}

static bool reserve(records *buffer, size_t capacity)
{
    if (capacity <= buffer->capacity)
        return true;
    capacity = TOW_MAX(TOW_MAX(capacity, CAPACITY_MIN), TOW_MIN(4 * buffer->capacity, BATCH));
    char *bytes = reallocarray(buffer->bytes, capacity, 1);
    if (!bytes)
        return false;
    buffer->bytes = bytes;
    buffer->capacity = capacity;
    return true;
}

static int bio_read(struct bio_st *bio, char *bytes, int room)
{
    tow_tls *tls = tow_openssl.BIO_get_data(bio);
    size_t size = TOW_MIN((size_t)room, buffered(&tls->in));
    if (!size) {
        tls->starved = true;
        tow_openssl.BIO_set_flags(bio, TOW_BIO_FLAGS_READ | TOW_BIO_FLAGS_SHOULD_RETRY);
        return -1;
    }
    memcpy(bytes, tls->in.bytes + tls->in.start, size);
    consume(&tls->in, size);
    return (int)size;
}

static int bio_write(struct bio_st *bio, const char *bytes, int size)
{
    tow_tls *tls = tow_openssl.BIO_get_data(bio);
    if (!tls->writing)
        return size;
    if (!reserve(&tls->out, tls->out.end + (size_t)size))
        return -1;
    memcpy(tls->out.bytes + tls->out.end, bytes, (size_t)size);
    tls->out.end += (size_t)size;
    return size;
}

static long bio_control(struct bio_st *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == TOW_BIO_CTRL_FLUSH;
}

static unsigned find_key(struct ssl_st *ssl, const char *identity, unsigned char *key,
                         unsigned key_max)
{
    const tow_tls *tls = tow_openssl.BIO_get_data(tow_openssl.SSL_get_rbio(ssl));
    if (strcmp(identity, tls->identity) != 0 || key_max < sizeof tls->key)
        return 0;
    memcpy(key, &tls->key, sizeof tls->key);
    return sizeof tls->key;
}

static unsigned offer_key(struct ssl_st *ssl, const char *hint, char *identity,
                          unsigned identity_max, unsigned char *key, unsigned key_max)
{
    (void)hint;
    const tow_tls *tls = tow_openssl.BIO_get_data(tow_openssl.SSL_get_rbio(ssl));
    tow_format(identity, identity_max, "%s", tls->identity);
    return find_key(ssl, identity, key, key_max);
}

/* These settings override the system's, which could allow older versions or no ephemeral keys. */
static bool configure(struct ssl_ctx_st *made)
{
    const tow_openssl_library *api = &tow_openssl;
    api->SSL_CTX_clear_options(made,
                               TOW_SSL_OP_ALLOW_NO_DHE_KEX | TOW_SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    api->SSL_CTX_set_psk_client_callback(made, offer_key);
    api->SSL_CTX_set_psk_server_callback(made, find_key);
    return api->SSL_CTX_ctrl(made, TOW_SSL_CTRL_SET_MIN_PROTO_VERSION, TOW_TLS1_3_VERSION, NULL) &&
           api->SSL_CTX_ctrl(made, TOW_SSL_CTRL_SET_MAX_PROTO_VERSION, TOW_TLS1_3_VERSION, NULL) &&
           api->SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") &&
           api->SSL_CTX_set_num_tickets(made, 0);
}

static bool prepare(void)
{
    const tow_openssl_library *api = &tow_openssl;
    context = api->SSL_CTX_new(api->TLS_method());
    bio_method = api->BIO_meth_new(TOW_BIO_TYPE_SOURCE_SINK, "towline");
    if (context && bio_method && configure(context) &&
        api->BIO_meth_set_read(bio_method, bio_read) &&
        api->BIO_meth_set_write(bio_method, bio_write) &&
        api->BIO_meth_set_ctrl(bio_method, bio_control))
        return true;
    api->BIO_meth_free(bio_method);
    api->SSL_CTX_free(context);
    return false;
}

tow_status tow_tls_load(const tow_config *config)
{
    return tow_openssl_load(config, prepare);
}

const char *tow_tls_version(void)
{
    return tow_openssl.OpenSSL_version(TOW_OPENSSL_VERSION);
}

static bool start(tow_tls *tls, bool client)
{
    const tow_openssl_library *api = &tow_openssl;
    tls->ssl = api->SSL_new(context);
    struct bio_st *bio = tls->ssl ? api->BIO_new(bio_method) : NULL;
    if (!bio) {
        api->ERR_clear_error();
        return false;
    }
    api->BIO_set_data(bio, tls);
    api->SSL_set_bio(tls->ssl, bio, bio);
    if (client) {
        /* A server may pass over the key and show a certificate. None is trusted. */
        api->SSL_set_verify(tls->ssl, TOW_SSL_VERIFY_PEER, NULL);
        api->SSL_set_connect_state(tls->ssl);
    } else {
        api->SSL_set_accept_state(tls->ssl);
    }
    return true;
}

tow_status tow_tls_create(int socket, bool client, const tow_tls_key *key, const char *identity,
                          tow_tls **made)
{
    tow_tls *tls = malloc(sizeof *tls);
    if (!tls)
        return tow_fail_memory();
    *tls = (tow_tls){socket, .mutex = PTHREAD_MUTEX_INITIALIZER, .identity = identity, .key = *key};
    tow_status status =
        tow_openssl_enter() ? TOW_OK : tow_fail(TOW_CLOSED, "the process is exiting");
    if (status == TOW_OK) {
        status = start(tls, client) ? TOW_OK : tow_fail_memory();
        tow_openssl_leave();
    }
    if (status == TOW_OK)
        *made = tls;
    else
        tow_tls_free(tls);
    return status;
}

void tow_tls_free(tow_tls *tls)
{
    if (!tls)
        return;
    if (tow_openssl_enter()) {
        tow_openssl.SSL_free(tls->ssl);
        tow_openssl_leave();
    }
    explicit_bzero(&tls->key, sizeof tls->key);
    free(tls->in.bytes);
    free(tls->out.bytes);
    free(tls);
}

static ssize_t fail(int error)
{
    errno = error;
    return -1;
}

static bool lock(tow_tls *tls, bool writing)
{
    if (!tow_openssl_enter())
        return false;
    pthread_mutex_lock(&tls->mutex);
    tls->writing = writing;
    return true;
}

static void unlock(tow_tls *tls)
{
    pthread_mutex_unlock(&tls->mutex);
    tow_openssl_leave();
}

/* Fills `in`, which is empty, and returns as recv() does. */
static ssize_t receive_records(tow_tls *tls)
{
    records *in = &tls->in;
    if (!reserve(in, tls->filled ? TOW_MIN(in->capacity + 1, BATCH) : 1))
        return fail(ENOMEM);
    ssize_t result = recv(tls->socket, in->bytes, in->capacity, 0);
    in->end = (size_t)TOW_MAX(result, 0);
    tls->filled = in->end == in->capacity;
    return result;
}

/* Returns 0 if `out` is empty afterwards, or else an errno. */
static int send_records(tow_tls *tls)
{
    records *out = &tls->out;
    if (!buffered(out))
        return 0;
    ssize_t result = send(tls->socket, out->bytes + out->start, buffered(out), MSG_NOSIGNAL);
    if (result < 0)
        return errno;
    consume(out, (size_t)result);
    return buffered(out) ? EAGAIN : 0;
}

/* Returns 0 once it is done, or else an errno. */
static int step_handshake(tow_tls *tls)
{
    if (!lock(tls, true))
        return ESHUTDOWN;
    tls->starved = false;
    bool done = tow_openssl.SSL_do_handshake(tls->ssl) == 1;
    int error = done ? 0 : tls->starved ? EAGAIN : EPROTO;
    if (error == EPROTO)
        tls->reason = tow_openssl_take_error();
    if (done && !tow_openssl.SSL_session_reused(tls->ssl)) {
        tls->reason = "the key was not used";
        error = EPROTO;
    }
    unlock(tls);
    return error;
}

ssize_t tow_tls_handshake(tow_tls *tls)
{
    for (;;) {
        int error = step_handshake(tls);
        /* A new socket has room for a flight, so it is an error if any of one is left. */
        int send_error = send_records(tls);
        if (error && error != EAGAIN)
            return fail(error);
        if (send_error)
            return fail(send_error == EAGAIN ? ENOBUFS : send_error);
        if (!error)
            return 1;
        ssize_t result = receive_records(tls);
        if (result <= 0)
            return result;
    }
}

/* Returns the bytes that it gave, from one record. */
static size_t decrypt_record(tow_tls *tls, char *bytes, size_t room)
{
    if (!lock(tls, false)) {
        tls->read_error = ESHUTDOWN;
        return 0;
    }
    tls->starved = false;
    int result = tow_openssl.SSL_read(tls->ssl, bytes, (int)TOW_MIN(room, RECORD_MAX));
    if (result <= 0 && !tls->starved) {
        tow_openssl.ERR_clear_error();
        tls->read_error = EBADMSG;
    }
    size_t size = (size_t)TOW_MAX(result, 0);
    tls->has_plaintext = size == room;
    unlock(tls);
    return size;
}

bool tow_tls_has_input(const tow_tls *tls)
{
    return tls->has_plaintext || buffered(&tls->in) || tls->read_error;
}

/* A place in a list of vectors. */
typedef struct cursor {
    const struct iovec *next, *end;
    char *bytes;
    size_t left; /* Of the vector that it is in. */
} cursor;

/* False at the list's end. */
static bool advance(cursor *at, size_t size)
{
    if (size) {
        at->bytes += size;
        at->left -= size;
    }
    for (; !at->left && at->next != at->end; at->next++) {
        at->bytes = at->next->iov_base;
        at->left = at->next->iov_len;
    }
    return at->left;
}

/* OpenSSL copies each record's plaintext with memcpy, which is slow where that is not cached. */
static void prefetch_record(const char *bytes)
{
    enum { LINE = 64 };
    for (size_t at = 0; at < RECORD_MAX; at += LINE)
        __builtin_prefetch(bytes + at, 0, 2);
}

ssize_t tow_tls_read(tow_tls *tls, const struct iovec *vectors, size_t count)
{
    cursor at = {vectors, vectors + count, NULL, 0};
    size_t total = 0, size = 0;
    bool drained = false;
    while (advance(&at, size) && !tls->read_error) {
        if (!tow_tls_has_input(tls)) {
            if (drained)
                break;
            ssize_t result = receive_records(tls);
            /* The kernel reports an error once, and an end-of-file from then on. */
            if (result <= 0)
                return total ? (ssize_t)total : result;
            drained = !tls->filled;
        }
        if (buffered(&tls->in) >= RECORD_MAX && at.left >= RECORD_MAX)
            prefetch_record(at.bytes);
        size = decrypt_record(tls, at.bytes, at.left);
        total += size;
    }
    return total ? (ssize_t)total : fail(tls->read_error ? tls->read_error : EAGAIN);
}

/* Adds one record to `out`. Returns 0 or an errno. */
static int encrypt_record(tow_tls *tls, const char *bytes, size_t size)
{
    if (!lock(tls, true))
        return ESHUTDOWN;
    bool keyed = ++tls->records_under_key % RECORDS_PER_KEY ||
                 tow_openssl.SSL_key_update(tls->ssl, TOW_SSL_KEY_UPDATE_NOT_REQUESTED);
    bool written = keyed && tow_openssl.SSL_write(tls->ssl, bytes, (int)size) == (int)size;
    if (!written)
        tow_openssl.ERR_clear_error();
    /* OpenSSL writes nothing after a read has failed, and the reader reports why. */
    int error = written ? 0 : tls->read_error ? EPIPE : ENOMEM;
    unlock(tls);
    return error;
}

/* Short vectors share a record. */
TOW_NOINLINE static int encrypt_gathered(tow_tls *tls, cursor *at, size_t *total)
{
    char record[RECORD_MAX];
    size_t size = 0, piece;
    do {
        piece = TOW_MIN(at->left, sizeof record - size);
        memcpy(record + size, at->bytes, piece);
        size += piece;
    } while (advance(at, piece) && size < sizeof record);
    *total += size;
    return encrypt_record(tls, record, size);
}

static int encrypt_next(tow_tls *tls, cursor *at, size_t *total)
{
    if (at->left < RECORD_MAX && at->next != at->end)
        return encrypt_gathered(tls, at, total);
    const char *bytes = at->bytes;
    size_t size = TOW_MIN(at->left, RECORD_MAX);
    if (size == RECORD_MAX)
        prefetch_record(bytes);
    advance(at, size);
    *total += size;
    return encrypt_record(tls, bytes, size);
}

ssize_t tow_tls_write(tow_tls *tls, const struct iovec *vectors, size_t count)
{
    cursor at = {vectors, vectors + count, NULL, 0};
    size_t total = 0;
    int error;
    advance(&at, 0);
    while (!(error = send_records(tls)) && at.left) {
        while (at.left && !error && tls->out.end < BATCH - 2 * RECORD_MAX)
            error = encrypt_next(tls, &at, &total);
        if (error)
            return fail(error);
    }
    return !error || (total && (error == EAGAIN || error == EINTR)) ? (ssize_t)total : fail(error);
}

bool tow_tls_has_output(const tow_tls *tls)
{
    return buffered(&tls->out);
}

static bool trim(records *buffer)
{
    if (buffer->capacity <= CAPACITY_MIN)
        return true;
    if (buffered(buffer))
        return false;
    free(buffer->bytes);
    *buffer = (records){0};
    return true;
}

bool tow_tls_trim_input(tow_tls *tls)
{
    return trim(&tls->in);
}

bool tow_tls_trim_output(tow_tls *tls)
{
    return trim(&tls->out);
}

const char *tow_tls_reason(const tow_tls *tls)
{
    return tls->reason;
}
