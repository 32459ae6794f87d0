/* OpenSSL 3 is loaded at run time, so that the library builds and runs without it. What is used of
 * its headers is declared here, and tests/c/test_openssl.c compares that with the real ones. */
#ifndef TOW_LINK_TLS_LIBRARY_H
#define TOW_LINK_TLS_LIBRARY_H

#include "core/config.h"

struct bio_st;
struct bio_method_st;
struct ossl_init_settings_st;
struct ssl_st;
struct ssl_ctx_st;
struct ssl_method_st;
struct x509_store_ctx_st;

#define TOW_OPENSSL_CONSTANTS(X)                                                                   \
    X(BIO_CTRL_FLUSH, 11)                                                                          \
    X(BIO_FLAGS_READ, 0x01)                                                                        \
    X(BIO_FLAGS_SHOULD_RETRY, 0x08)                                                                \
    X(BIO_TYPE_SOURCE_SINK, 0x0400)                                                                \
    X(OPENSSL_INIT_NO_ATEXIT, 0x00080000)                                                          \
    X(OPENSSL_VERSION, 0)                                                                          \
    X(SSL_CTRL_SET_MIN_PROTO_VERSION, 123)                                                         \
    X(SSL_CTRL_SET_MAX_PROTO_VERSION, 124)                                                         \
    X(SSL_KEY_UPDATE_NOT_REQUESTED, 0)                                                             \
    X(SSL_OP_ALLOW_NO_DHE_KEX, 1 << 10)                                                            \
    X(SSL_OP_ENABLE_MIDDLEBOX_COMPAT, 1 << 20)                                                     \
    X(SSL_VERIFY_PEER, 1)                                                                          \
    X(SSL3_RT_MAX_PLAIN_LENGTH, 16384)                                                             \
    X(TLS1_3_VERSION, 0x0304)

#define TOW_OPENSSL_CONSTANT(name, value) TOW_##name = (value),
enum { TOW_OPENSSL_CONSTANTS(TOW_OPENSSL_CONSTANT) };
#undef TOW_OPENSSL_CONSTANT

typedef unsigned tow_psk_client_callback(struct ssl_st *ssl, const char *hint, char *identity,
                                         unsigned identity_max, unsigned char *key,
                                         unsigned key_max);
typedef unsigned tow_psk_server_callback(struct ssl_st *ssl, const char *identity,
                                         unsigned char *key, unsigned key_max);

// clang-format off
#define TOW_OPENSSL_FUNCTIONS(X)                                                                   \
    X(int, OPENSSL_init_ssl, uint64_t, const struct ossl_init_settings_st *)                       \
    X(int, OPENSSL_atexit, void (*)(void))                                                         \
    X(const char *, OpenSSL_version, int)                                                          \
    X(void, ERR_clear_error, void)                                                                 \
    X(unsigned long, ERR_peek_last_error, void)                                                    \
    X(const char *, ERR_reason_error_string, unsigned long)                                        \
    X(struct bio_method_st *, BIO_meth_new, int, const char *)                                     \
    X(void, BIO_meth_free, struct bio_method_st *)                                                 \
    X(int, BIO_meth_set_read, struct bio_method_st *, int (*)(struct bio_st *, char *, int))       \
    X(int, BIO_meth_set_write, struct bio_method_st *,                                             \
      int (*)(struct bio_st *, const char *, int))                                                 \
    X(int, BIO_meth_set_ctrl, struct bio_method_st *,                                              \
      long (*)(struct bio_st *, int, long, void *))                                                \
    X(struct bio_st *, BIO_new, const struct bio_method_st *)                                      \
    X(void, BIO_set_data, struct bio_st *, void *)                                                 \
    X(void *, BIO_get_data, struct bio_st *)                                                       \
    X(void, BIO_set_flags, struct bio_st *, int)                                                   \
    X(const struct ssl_method_st *, TLS_method, void)                                              \
    X(struct ssl_ctx_st *, SSL_CTX_new, const struct ssl_method_st *)                              \
    X(void, SSL_CTX_free, struct ssl_ctx_st *)                                                     \
    X(long, SSL_CTX_ctrl, struct ssl_ctx_st *, int, long, void *)                                  \
    X(uint64_t, SSL_CTX_clear_options, struct ssl_ctx_st *, uint64_t)                              \
    X(int, SSL_CTX_set_ciphersuites, struct ssl_ctx_st *, const char *)                            \
    X(int, SSL_CTX_set_num_tickets, struct ssl_ctx_st *, size_t)                                   \
    X(void, SSL_CTX_set_psk_client_callback, struct ssl_ctx_st *, tow_psk_client_callback *)       \
    X(void, SSL_CTX_set_psk_server_callback, struct ssl_ctx_st *, tow_psk_server_callback *)       \
    X(struct ssl_st *, SSL_new, struct ssl_ctx_st *)                                               \
    X(void, SSL_free, struct ssl_st *)                                                             \
    X(void, SSL_set_bio, struct ssl_st *, struct bio_st *, struct bio_st *)                        \
    X(struct bio_st *, SSL_get_rbio, const struct ssl_st *)                                        \
    X(void, SSL_set_verify, struct ssl_st *, int, int (*)(int, struct x509_store_ctx_st *))        \
    X(void, SSL_set_connect_state, struct ssl_st *)                                                \
    X(void, SSL_set_accept_state, struct ssl_st *)                                                 \
    X(int, SSL_do_handshake, struct ssl_st *)                                                      \
    X(int, SSL_session_reused, const struct ssl_st *)                                              \
    X(int, SSL_key_update, struct ssl_st *, int)                                                   \
    X(int, SSL_read, struct ssl_st *, void *, int)                                                 \
    X(int, SSL_write, struct ssl_st *, const void *, int)
// clang-format on

typedef struct tow_openssl_library {
#define TOW_OPENSSL_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
    TOW_OPENSSL_FUNCTIONS(TOW_OPENSSL_POINTER)
#undef TOW_OPENSSL_POINTER
} tow_openssl_library;

/* Filled by the first tow_openssl_load() that succeeds, and never changed. */
extern tow_openssl_library tow_openssl;

/* Any thread. `prepare` runs once after the library is loaded, or again if it fails.
 * Fails with TOW_UNSUPPORTED. */
tow_status tow_openssl_load(const tow_config *config, bool (*prepare)(void));

/* Every later call to OpenSSL is made between these two, so that neither a fork nor OpenSSL's
 * clean-up at exit finds a thread inside it. The first is false once that clean-up has begun. */
bool tow_openssl_enter(void);
void tow_openssl_leave(void);

/* Why OpenSSL last failed on this thread. It empties the thread's queue of errors, which the
 * program's own use of OpenSSL shares. */
const char *tow_openssl_take_error(void);

#endif
