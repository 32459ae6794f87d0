/* A node's address, and the texts that users type: "host:port" and sizes. No name is looked up. */
#include "input.h"
#include "peer/address.h"
#include "peer/hmac.h"

enum { CHECKSUM = 8 };

static void try_address(const uint8_t *bytes, size_t size)
{
    tow_address first, second;
    uint8_t once[TOW_ADDRESS_MAX], twice[TOW_ADDRESS_MAX];
    if (tow_address_decode(bytes, size, &first) != TOW_OK)
        return;
    REQUIRE(tow_address_encode(&first, once) == size);
    REQUIRE(tow_address_decode(once, size, &second) == TOW_OK);
    REQUIRE(tow_address_encode(&second, twice) == size && !memcmp(once, twice, size));
    for (size_t i = 0; i < first.sockaddrs.count; i++) {
        char text[TOW_SOCKADDR_TEXT];
        tow_host_port target;
        tow_sockaddr_format(&first.sockaddrs.at[i], text);
        REQUIRE(tow_host_port_parse(text, &target) == TOW_OK);
        REQUIRE(target.port == tow_sockaddr_port(&first.sockaddrs.at[i]));
    }
}

/* No input would hit the checksum by chance. */
static void try_sealed_address(const uint8_t *bytes, size_t size)
{
    uint8_t *sealed = malloc(size + CHECKSUM);
    REQUIRE(sealed);
    tow_digest checksum = tow_sha256(bytes, size);
    memcpy(sealed, bytes, size);
    memcpy(sealed + size, &checksum, CHECKSUM);
    try_address(sealed, size + CHECKSUM);
    free(sealed);
}

/* A numeric place that is printed reads back as the same. */
static void try_target(const char *text)
{
    tow_host_port target;
    tow_sockaddrs sockaddrs;
    char once[TOW_SOCKADDR_TEXT], twice[TOW_SOCKADDR_TEXT];
    if (tow_host_port_parse(text, &target) != TOW_OK) {
        REQUIRE(strstr(tow_last_error(), "host:port") && !strchr(tow_last_error(), '\n'));
        return;
    }
    REQUIRE(strlen(target.host) <= strlen(text));
    if (tow_host_port_resolve(&target, true, &sockaddrs) != TOW_OK)
        return;
    REQUIRE(sockaddrs.count == 1 && tow_sockaddr_port(sockaddrs.at) == target.port);
    tow_sockaddr_format(sockaddrs.at, once);
    REQUIRE(tow_host_port_parse(once, &target) == TOW_OK);
    REQUIRE(tow_host_port_resolve(&target, true, &sockaddrs) == TOW_OK);
    tow_sockaddr_format(sockaddrs.at, twice);
    REQUIRE(!strcmp(once, twice));
}

static void try_size(const char *text)
{
    char digits[32];
    uint64_t size, again;
    if (tow_parse_size(text, &size) != TOW_OK)
        return;
    snprintf(digits, sizeof digits, "%llu", (unsigned long long)size);
    REQUIRE(size >> 53 || (tow_parse_size(digits, &again) == TOW_OK && again == size));
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    try_address(bytes, size);
    if (size >= 4 && !memcmp(bytes, "TOWA", 4))
        try_sealed_address(bytes, size);
    char *text = strndup((const char *)bytes, size);
    REQUIRE(text);
    try_target(text);
    try_size(text);
    free(text);
    return 0;
}
