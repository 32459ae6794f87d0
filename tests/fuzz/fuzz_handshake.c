/* Sends handshake messages to a real node that calls or is called on a Unix socket. A message
 * begins as the right one for its step, and the input alters it, signs it or not, and cuts it
 * up. */
#include "link/shm/shm.h"
#include "peer/handshake.h"
#include "rig.h"

#include <sys/socket.h>
#include <unistd.h>

typedef struct peer_info {
    int socket, segment;
    const uint8_t *secret;
    uint64_t instance;
    tow_transcript transcript;
    bool proved_secret, proved_token; /* It has sent a message with that proof. */
} peer_info;

static tow_handshake_msg handshake_msg;

static void alter(input *in)
{
    for (unsigned count = choose(in, 8); count; count--) {
        size_t at = choose(in, 256);
        at += 256 * (size_t)choose(in, 2);
        take_bytes(in, (char *)&handshake_msg + at, 1 + choose(in, 8));
    }
}

static void send_in_pieces(const peer_info *us, input *in)
{
    size_t size = sizeof handshake_msg.head +
                  TOW_MIN(handshake_msg.head.tail_size, sizeof handshake_msg.tail);
    for (size_t at = 0, piece; at < size; at += piece) {
        piece = choose(in, 256);
        piece = piece && piece < size - at ? piece : size - at;
        send(us->socket, (char *)&handshake_msg + at, piece, MSG_NOSIGNAL);
        rig_drive();
    }
}

static void say(peer_info *us, tow_handshake_step step, input *in)
{
    bool has_link_address = step >= TOW_REQUEST;
    memset(&handshake_msg, 0, sizeof handshake_msg);
    handshake_msg.head = tow_handshake_header_of(step, has_link_address ? sizeof(uint64_t[4]) : 0);
    handshake_msg.head.instance = us->instance;
    handshake_msg.head.transports = TOW_USE_SHM;
    handshake_msg.head.peer_timeout = TOW_SECOND;
    handshake_msg.head.policy = choose(in, 16);
    unsigned keys = choose(in, 4);
    /* What is altered before the signing still has a proof, and so gets further. */
    alter(in);
    handshake_msg.head.tail_size = TOW_MIN(handshake_msg.head.tail_size, TOW_LINK_ADDRESS_MAX);
    tow_handshake_header_sign(&handshake_msg.head, handshake_msg.tail, &us->transcript,
                              keys & 1 ? "token" : NULL, keys & 2 ? NULL : us->secret);
    us->proved_token |= keys & 1;
    us->proved_secret |= !(keys & 2);
    alter(in);
    if (handshake_msg.head.tail_size <= TOW_LINK_ADDRESS_MAX && choose(in, 2) == 0)
        tow_handshake_msg_send(us->socket, &handshake_msg.head, handshake_msg.tail,
                               choose(in, 4) ? us->socket : us->segment);
    else
        send_in_pieces(us, in);
    rig_drive();
}

/* Whatever we sent, what the node sends is well formed. */
static void hear(peer_info *us)
{
    size_t missing;
    ssize_t size = recv(us->socket, &handshake_msg, sizeof handshake_msg, 0);
    if (size <= 0)
        return;
    REQUIRE(tow_handshake_msg_check(&handshake_msg, (size_t)size, &missing) == TOW_READ_WHOLE);
    tow_handshake_msg_verify(&handshake_msg, &us->transcript, NULL, NULL);
    /* The token is proved to nobody who has proved nothing. */
    REQUIRE(us->proved_secret ||
            tow_digest_equal(&handshake_msg.head.token_proof, &(tow_digest){0}));
}

static int make_segment(void)
{
    static int segment = -1;
    tow_link *link;
    if (segment < 0) {
        REQUIRE(tow_shm_prepare(&rig_node->engine, &rig_node->config, &segment, &link) == TOW_OK);
        link->methods->discard(link);
    }
    return segment;
}

static void call_node(peer_info *us, input *in)
{
    const tow_conn_manager *cm = &rig_node->cm;
    const void *address;
    size_t size;
    struct sockaddr_un name;
    REQUIRE(tow_node_address(rig_node, &address, &size) == TOW_OK);
    socklen_t length = tow_unix_name(cm->instance, &name);
    us->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    REQUIRE(us->socket >= 0 && connect(us->socket, (struct sockaddr *)&name, length) == 0);
    us->secret = cm->secret;
    us->segment = make_segment();
    us->instance = cm->instance;
    say(us, TOW_HELLO, in);
    hear(us);
    say(us, TOW_REQUEST, in);
    hear(us);
}

/* The address names no place, so the node calls our Unix socket and nothing else. */
static tow_op *answer_node(peer_info *us, input *in)
{
    static tow_address address = {.secret = {7}};
    uint8_t bytes[TOW_ADDRESS_MAX];
    struct sockaddr_un name;
    tow_op *op;
    address.instance = ~rig_node->cm.instance;
    socklen_t length = tow_unix_name(address.instance, &name);
    int listen_socket = socket(AF_UNIX, SOCK_STREAM, 0);
    REQUIRE(listen_socket >= 0 && bind(listen_socket, (struct sockaddr *)&name, length) == 0 &&
            !listen(listen_socket, 1));
    REQUIRE(tow_node_connect_address(rig_node, bytes, tow_address_encode(&address, bytes), NULL,
                                     &op) == TOW_OK);
    us->socket = accept4(listen_socket, NULL, NULL, SOCK_NONBLOCK);
    close(listen_socket);
    rig_drive();
    us->secret = address.secret;
    us->instance = address.instance;
    hear(us);
    say(us, TOW_CHALLENGE, in);
    hear(us);
    say(us, TOW_ANSWER, in);
    return op;
}

static bool is_one_line(const char *text)
{
    while ((unsigned char)*text >= ' ')
        text++;
    return !*text;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    input in = {bytes, size};
    peer_info us = {.segment = -1, .transcript = tow_transcript_begin(true)};
    tow_op *op = NULL;
    rig_start(&in);
    rig_node->config.token = choose(&in, 2) ? "token" : NULL;
    rig_node->config.allow_anyone = choose(&in, 2);
    rig_node->config.single_copy = TOW_SINGLE_COPY_STRICT;
    if (choose(&in, 2))
        op = answer_node(&us, &in);
    else
        call_node(&us, &in);
    TOW_LIST_EACH (entry, &rig_node->cm.peers) {
        bool lacks_token = rig_node->config.token && !us.proved_token;
        REQUIRE(us.proved_secret);
        REQUIRE(!lacks_token || (rig_node->config.allow_anyone &&
                                 !TOW_CONTAINER_OF(entry, tow_peer, member)->trusted));
    }
    close(us.socket);
    rig_drive();
    if (op) {
        REQUIRE(tow_op_status(op) != TOW_PENDING && is_one_line(tow_op_error(op)));
        tow_op_release(op);
    }
    REQUIRE(!rig_node->cm.listening.pending_conn_count);
    rig_finish();
    return 0;
}
