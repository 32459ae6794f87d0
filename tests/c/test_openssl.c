/* What the library declares of OpenSSL is what OpenSSL's own headers do. */
#include "check.h"
#include "link/tls/library.h"

#include <stdlib.h>

/* Each architecture has its own copy of this header, so a cross compiler may lack only that one. */
#if __has_include(<openssl/opensslconf.h>)
#include <openssl/err.h>
#include <openssl/ssl.h>
#endif

#if OPENSSL_VERSION_MAJOR == 3
#define SAME_TYPE(result, name, ...)                                                               \
    CHECK(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)));
#define SAME_VALUE(name, value) CHECK((uint64_t)(name) == (uint64_t)(value));

TEST(prototypes_and_constants_match_the_headers){TOW_OPENSSL_FUNCTIONS(SAME_TYPE)
                                                     TOW_OPENSSL_CONSTANTS(SAME_VALUE)}
#else
TEST(headers_are_missing_only_outside_ci)
{
    const char *ci = getenv("CI");
    if (ci && !strcmp(ci, "true"))
        FAIL("CI needs OpenSSL 3's headers: install libssl-dev");
}
#endif
