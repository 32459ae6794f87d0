/* Addresses and handshake messages, as bytes and on a socket. */
#include "nodes.h"
#include "peer/address.h"
#include "peer/handshake_msg.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

static tow_address sample_address(size_t count)
{
    tow_address address = {.instance = 0x0102030405060708, .host = 42, .sockaddrs.count = count};
    fill(address.secret, sizeof address.secret, 1);
    for (size_t i = 0; i < count; i++) {
        tow_sockaddrs one;
        tow_host_port target = {.port = (uint16_t)(7000 + i)};
        snprintf(target.host, sizeof target.host, i % 2 ? "2001:db8::%zu" : "127.0.0.%zu", i + 1);
        CHECK_OK(tow_host_port_resolve(&target, true, &one));
        address.sockaddrs.at[i] = one.at[0];
    }
    return address;
}

TEST(an_address_survives_its_bytes)
{
    for (size_t count = 0; count <= TOW_SOCKADDRS_MAX; count++) {
        uint8_t bytes[TOW_ADDRESS_MAX];
        tow_address address = sample_address(count), decoded;
        size_t size = tow_address_encode(&address, bytes);
        CHECK_EQUAL(size, 48 + 20 * count);
        CHECK_OK(tow_address_decode(bytes, size, &decoded));
        CHECK(decoded.instance == address.instance && decoded.host == address.host);
        CHECK(!memcmp(decoded.secret, address.secret, sizeof address.secret));
        CHECK_EQUAL(decoded.sockaddrs.count, count);
        for (size_t i = 0; i < count; i++) {
            char before[TOW_SOCKADDR_TEXT], after[TOW_SOCKADDR_TEXT];
            tow_sockaddr_format(&address.sockaddrs.at[i], before);
            tow_sockaddr_format(&decoded.sockaddrs.at[i], after);
            CHECK_TEXT(after, before);
        }
    }
}

TEST(an_address_that_is_cut_altered_or_newer_is_refused)
{
    uint8_t bytes[TOW_ADDRESS_MAX] = {0};
    tow_address address = sample_address(2);
    size_t size = tow_address_encode(&address, bytes);
    for (size_t other = 0; other <= sizeof bytes; other++)
        CHECK_FAILS(tow_address_decode(bytes, other, &address),
                    other == size ? TOW_OK : TOW_INVALID);
    for (size_t bit = 0; bit < 8 * size; bit++) {
        bytes[bit / 8] ^= 1 << bit % 8;
        CHECK_FAILS(tow_address_decode(bytes, size, &address), TOW_INVALID);
        bytes[bit / 8] ^= 1 << bit % 8;
    }
    bytes[4]++;
    tow_digest checksum = tow_sha256(bytes, size - 8);
    memcpy(bytes + size - 8, &checksum, 8);
    CHECK_FAILS(tow_address_decode(bytes, size, &address), TOW_INVALID);
    CHECK_MENTIONS(tow_last_error(), "same version");
}

TEST(hosts_and_ports_are_read_as_people_write_them)
{
    static const struct {
        const char *text, *host;
        uint16_t port;
    } good[] = {{"host:80", "host", 80},
                {" host : 65535\n", "host", 65535},
                {"host", "host", 0},
                {":7", "", 7},
                {"[::1]:80", "::1", 80},
                {"[::1]", "::1", 0},
                {"fe80::1:80", "fe80::1:80", 0}};
    static const char *const bad[] = {"",
                                      "host:",
                                      "host:65536",
                                      "host:-1",
                                      "host:8x",
                                      "[::1",
                                      "[]:80",
                                      "[::1]80",
                                      "a:b:c",
                                      "http://host:80",
                                      "host:18446744073709551696"};
    tow_host_port target;
    for (size_t i = 0; i < COUNT(good); i++) {
        CHECK_OK(tow_host_port_parse(good[i].text, &target));
        CHECK_TEXT(target.host, good[i].host);
        CHECK_EQUAL(target.port, good[i].port);
    }
    for (size_t i = 0; i < COUNT(bad); i++) {
        if (tow_host_port_parse(bad[i], &target) != TOW_INVALID)
            FAIL("\"%s\" was taken", bad[i]);
        CHECK_MENTIONS(tow_last_error(), "host:port");
    }
}

static tow_handshake_msg handshake_msg;

TEST(a_handshake_msg_is_whole_at_its_last_byte_and_never_asks_for_more)
{
    const size_t whole = sizeof handshake_msg.head + 5;
    size_t missing;
    memset(&handshake_msg, '\n', sizeof handshake_msg);
    handshake_msg.head = tow_handshake_header_of(TOW_REQUEST, 5);
    memset(handshake_msg.head.caller_end, '\n', sizeof handshake_msg.head.caller_end);
    for (size_t size = 0; size < whole; size++) {
        CHECK_EQUAL(tow_handshake_msg_check(&handshake_msg, size, &missing), TOW_READ_PART);
        CHECK(missing && size + missing <= whole);
    }
    CHECK_EQUAL(tow_handshake_msg_check(&handshake_msg, whole, &missing), TOW_READ_WHOLE);
    CHECK_EQUAL(strlen(handshake_msg.tail), 5);
    CHECK_EQUAL(strspn(handshake_msg.head.caller_end, "?"), TOW_SOCKADDR_TEXT - 1);
}

TEST(a_stranger_or_a_malformed_handshake_msg_is_known_early)
{
    size_t missing;
    handshake_msg.head.magic[0] = 'G';
    CHECK_EQUAL(tow_handshake_msg_check(&handshake_msg, 1, &missing), TOW_READ_FOREIGN);
    handshake_msg.head = tow_handshake_header_of(TOW_HELLO, TOW_LINK_ADDRESS_MAX + 1);
    CHECK_EQUAL(tow_handshake_msg_check(&handshake_msg, 16, &missing), TOW_READ_FOREIGN);
    handshake_msg.head.version++;
    CHECK_EQUAL(tow_handshake_msg_check(&handshake_msg, 16, &missing), TOW_READ_OTHER_VERSION);
    handshake_msg.head = tow_handshake_header_of(TOW_HELLO, 0);
    handshake_msg.head.step = TOW_REFUSAL + 1;
    CHECK_EQUAL(tow_handshake_msg_check(&handshake_msg, sizeof handshake_msg.head, &missing),
                TOW_READ_FOREIGN);
}

static unsigned verify(tow_transcript transcript, const char *token, const uint8_t *secret)
{
    return tow_handshake_msg_verify(&handshake_msg, &transcript, token, secret);
}

TEST(a_proof_holds_for_one_key_one_handshake_and_one_direction)
{
    const uint8_t secret[TOW_SECRET_SIZE] = {1}, wrong[TOW_SECRET_SIZE] = {2};
    const tow_transcript before = tow_transcript_begin(false);
    tow_transcript after = before;
    handshake_msg.head = tow_handshake_header_of(TOW_REQUEST, 0);
    CHECK_EQUAL(verify(before, NULL, NULL), 0);
    tow_handshake_header_sign(&handshake_msg.head, NULL, &after, "token", secret);
    CHECK_EQUAL(verify(before, "token", secret), TOW_HAS_TOKEN | TOW_HAS_SECRET);
    CHECK_EQUAL(verify(before, "other", secret), TOW_HAS_SECRET);
    CHECK_EQUAL(verify(before, "token", wrong), TOW_HAS_TOKEN);
    CHECK_EQUAL(verify(tow_transcript_begin(true), "token", secret), 0);
    CHECK_EQUAL(verify(after, "token", secret), 0);
    handshake_msg.head.step = TOW_ANSWER;
    CHECK_EQUAL(verify(before, "token", secret), 0);
}

TEST(a_proof_covers_every_byte_of_its_handshake_msg)
{
    const tow_transcript before = tow_transcript_begin(false);
    tow_transcript after = before;
    handshake_msg.head = tow_handshake_header_of(TOW_REQUEST, 32);
    tow_handshake_header_sign(&handshake_msg.head, handshake_msg.tail, &after, "token", NULL);
    for (size_t at = 0; at < sizeof handshake_msg.head + 32; at++) {
        bool unused = at - offsetof(tow_handshake_header, secret_proof) < sizeof(tow_digest);
        if (at - offsetof(tow_handshake_header, tail_size) < sizeof handshake_msg.head.tail_size)
            continue; /* tow_handshake_msg_check() bounds it. */
        ((char *)&handshake_msg)[at] ^= 1;
        CHECK_EQUAL(verify(before, "token", NULL), unused ? TOW_HAS_TOKEN : 0);
        ((char *)&handshake_msg)[at] ^= 1;
    }
}

static tow_sockaddr loopback(uint16_t port)
{
    return (tow_sockaddr){.v4 = {AF_INET, htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}}};
}

/* All that a later version is bound to share with this one. */
static void send_future_handshake_msg(int fd)
{
    tow_handshake_header handshake_header = tow_handshake_header_of(TOW_HELLO, 0);
    handshake_header.version = 77;
    CHECK_EQUAL(write(fd, &handshake_header, offsetof(tow_handshake_header, step)), 16);
}

TEST(a_caller_of_another_version_is_told_why)
{
    tow_node *node = make_node();
    tow_listener *listener;
    CHECK_OK(tow_node_listen(node, NULL, &listener));
    tow_sockaddr place = loopback(tow_listener_port(listener));
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(fd >= 0 && connect(fd, &place.any, sizeof place.v4) == 0);
    send_future_handshake_msg(fd);
    size_t missing;
    ssize_t size = recv(fd, &handshake_msg, sizeof handshake_msg, MSG_WAITALL);
    CHECK(size > 0);
    CHECK_EQUAL(tow_handshake_msg_check(&handshake_msg, (size_t)size, &missing), TOW_READ_WHOLE);
    CHECK(handshake_msg.head.step == TOW_REFUSAL && handshake_msg.head.status == TOW_CONNECT_ERROR);
    CHECK_MENTIONS(handshake_msg.tail, "version 77");
    CHECK_EQUAL(counter_of(node, "refused_handshakes"), 1);
    close(fd);
    tow_listener_release(listener);
    tow_node_destroy(node);
}

/* A port of ours that refuses callers until it listens. */
static int reserve_port(char address[TOW_SOCKADDR_TEXT])
{
    tow_sockaddr place = loopback(0);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(fd >= 0 && bind(fd, &place.any, sizeof place.v4) == 0);
    CHECK(tow_socket_end(fd, true, &place));
    tow_sockaddr_format(&place, address);
    return fd;
}

TEST(a_connect_to_another_version_says_why)
{
    char address[TOW_SOCKADDR_TEXT];
    int listen_socket = reserve_port(address);
    tow_node *node = make_node();
    tow_op *op;
    CHECK(listen(listen_socket, 1) == 0);
    CHECK_OK(tow_node_connect(node, address, NULL, &op));
    int fd = accept(listen_socket, NULL, NULL);
    CHECK(fd >= 0);
    CHECK_EQUAL(recv(fd, &handshake_msg, sizeof handshake_msg.head, MSG_WAITALL),
                sizeof handshake_msg.head);
    send_future_handshake_msg(fd);
    AWAIT(op, TOW_CONNECT_ERROR);
    CHECK_MENTIONS(tow_op_error(op), "version 77");
    CHECK_MENTIONS(tow_op_error(op), "same release");
    close(fd);
    close(listen_socket);
    tow_op_release(op);
    tow_node_destroy(node);
}

TEST(a_refused_port_fails_at_once_unless_the_connect_retries)
{
    char address[TOW_SOCKADDR_TEXT];
    int listen_socket = reserve_port(address);
    tow_node *node = make_node();
    tow_op *op;
    CHECK_OK(tow_node_connect(node, address, NULL, &op));
    AWAIT(op, TOW_CONNECT_ERROR);
    CHECK_MENTIONS(tow_op_error(op), address);
    CHECK_MENTIONS(tow_op_error(op), "refused");
    tow_op_release(op);
    tow_op_options retrying = {.size = sizeof retrying, .timeout = 0.05, .flags = TOW_RETRY};
    CHECK_OK(tow_node_connect(node, address, &retrying, &op));
    FINISH(op, TOW_TIMEOUT);
    close(listen_socket);
    tow_node_destroy(node);
}

TEST(the_key_for_tls_depends_on_each_input_and_is_no_proof)
{
    const uint8_t secret[TOW_SECRET_SIZE] = {1}, other_secret[TOW_SECRET_SIZE] = {2};
    tow_transcript first = tow_transcript_begin(false), second = first;
    tow_handshake_header head = tow_handshake_header_of(TOW_REQUEST, 0);
    tow_handshake_header_sign(&head, NULL, &second, "token", secret);
    tow_tls_key keys[] = {tow_transcript_key(&second, "token", secret),
                          tow_transcript_key(&first, "token", secret),
                          tow_transcript_key(&second, "other", secret),
                          tow_transcript_key(&second, "token", other_secret),
                          tow_transcript_key(&second, "token", NULL),
                          tow_transcript_key(&second, NULL, secret)};
    for (size_t i = 0; i < COUNT(keys); i++)
        for (size_t j = 0; j < i; j++)
            CHECK(memcmp(&keys[i], &keys[j], sizeof *keys) != 0);
    tow_digest proofs[] = {head.token_proof, head.secret_proof};
    CHECK(memcmp(keys, tow_sha256(proofs, sizeof proofs).bytes, sizeof *keys) != 0);
}
