/* Handshake letters, to a real node that calls or is called on a Unix socket. A letter begins as
 * the right one for its step, and the input alters it, signs it or not, and cuts it up. */
#include "link/local/local.h"
#include "peer/shake.h"
#include "rig.h"

#include <sys/socket.h>
#include <unistd.h>

typedef struct party {
    int socket, segment;
    const uint8_t *secret;
    uint64_t instance;
    tow_transcript transcript;
    bool proved_secret, proved_token; /* It has sent a letter with that proof. */
} party;

static tow_letter letter;

static void alter(input *in)
{
    for (unsigned count = choose(in, 8); count; count--) {
        size_t at = choose(in, 256);
        at += 256 * (size_t)choose(in, 2);
        take_bytes(in, (char *)&letter + at, 1 + choose(in, 8));
    }
}

static void send_in_pieces(const party *us, input *in)
{
    size_t size = sizeof letter.head + TOW_MIN(letter.head.tail_size, sizeof letter.tail);
    for (size_t at = 0, piece; at < size; at += piece) {
        piece = choose(in, 256);
        piece = piece && piece < size - at ? piece : size - at;
        send(us->socket, (char *)&letter + at, piece, MSG_NOSIGNAL);
        rig_drive();
    }
}

static void say(party *us, tow_greeting_step step, input *in)
{
    bool has_card = step >= TOW_REQUEST;
    memset(&letter, 0, sizeof letter);
    letter.head = tow_greeting_of(step, has_card ? sizeof(uint64_t[4]) : 0);
    letter.head.instance = us->instance;
    letter.head.transports = TOW_USE_SHM;
    letter.head.peer_timeout = TOW_SECOND;
    letter.head.policy = choose(in, 16);
    unsigned keys = choose(in, 4);
    /* What is altered before the signing still has a proof, and so gets further. */
    alter(in);
    letter.head.tail_size = TOW_MIN(letter.head.tail_size, TOW_CARD_MAX);
    tow_greeting_sign(&letter.head, letter.tail, &us->transcript, keys & 1 ? "token" : NULL,
                      keys & 2 ? NULL : us->secret);
    us->proved_token |= keys & 1;
    us->proved_secret |= !(keys & 2);
    alter(in);
    if (letter.head.tail_size <= TOW_CARD_MAX && choose(in, 2) == 0)
        tow_letter_send(us->socket, &letter.head, letter.tail,
                        choose(in, 4) ? us->socket : us->segment);
    else
        send_in_pieces(us, in);
    rig_drive();
}

/* Whatever we sent, what the node sends is well formed. */
static void hear(party *us)
{
    size_t missing;
    ssize_t size = recv(us->socket, &letter, sizeof letter, 0);
    if (size <= 0)
        return;
    REQUIRE(tow_letter_check(&letter, (size_t)size, &missing) == TOW_READ_WHOLE);
    tow_letter_verify(&letter, &us->transcript, NULL, NULL);
    /* The token is proved to nobody who has proved nothing. */
    REQUIRE(us->proved_secret || tow_digest_equal(&letter.head.token_proof, &(tow_digest){0}));
}

static int make_segment(void)
{
    static int segment = -1;
    tow_link *link;
    if (segment < 0) {
        REQUIRE(tow_local_prepare(&rig_node->engine, &rig_node->config, &segment, &link) == TOW_OK);
        link->methods->discard(link);
    }
    return segment;
}

static void call_node(party *us, input *in)
{
    const tow_roster *roster = &rig_node->mailbox.roster;
    const void *address;
    size_t size;
    struct sockaddr_un name;
    REQUIRE(tow_node_address(rig_node, &address, &size) == TOW_OK);
    socklen_t length = tow_unix_name(roster->instance, &name);
    us->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    REQUIRE(us->socket >= 0 && connect(us->socket, (struct sockaddr *)&name, length) == 0);
    us->secret = roster->secret;
    us->segment = make_segment();
    us->instance = roster->instance;
    say(us, TOW_HELLO, in);
    hear(us);
    say(us, TOW_REQUEST, in);
    hear(us);
}

/* The address names no place, so the node calls our Unix socket and nothing else. */
static tow_op *answer_node(party *us, input *in)
{
    static tow_address address = {.secret = {7}};
    uint8_t bytes[TOW_ADDRESS_MAX];
    struct sockaddr_un name;
    tow_op *op;
    address.instance = ~rig_node->mailbox.roster.instance;
    socklen_t length = tow_unix_name(address.instance, &name);
    int door = socket(AF_UNIX, SOCK_STREAM, 0);
    REQUIRE(door >= 0 && bind(door, (struct sockaddr *)&name, length) == 0 && !listen(door, 1));
    REQUIRE(tow_node_connect_address(rig_node, bytes, tow_address_encode(&address, bytes), NULL,
                                     &op) == TOW_OK);
    us->socket = accept4(door, NULL, NULL, SOCK_NONBLOCK);
    close(door);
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
    party us = {.segment = -1, .transcript = tow_transcript_begin(true)};
    tow_op *op = NULL;
    rig_start(&in);
    rig_node->config.token = choose(&in, 2) ? "token" : NULL;
    rig_node->config.allow_anyone = choose(&in, 2);
    rig_node->config.single_copy = TOW_SINGLE_COPY_STRICT;
    if (choose(&in, 2))
        op = answer_node(&us, &in);
    else
        call_node(&us, &in);
    TOW_LIST_EACH (entry, &rig_node->mailbox.roster.peers) {
        bool lacks_token = rig_node->config.token && !us.proved_token;
        REQUIRE(us.proved_secret);
        REQUIRE(!lacks_token ||
                (rig_node->config.allow_anyone && !TOW_OWNER(entry, tow_peer, member)->trusted));
    }
    close(us.socket);
    rig_drive();
    if (op) {
        REQUIRE(tow_op_status(op) != TOW_PENDING && is_one_line(tow_op_error(op)));
        tow_op_release(op);
    }
    REQUIRE(!rig_node->mailbox.roster.visitor_count);
    rig_finish();
    return 0;
}
