/* A real UCX link, whose other side sends any link address and any label.
 *
 * UCX itself is stood in for: it trusts what it is given, and its parsers are not ours to test. */
#include "link/rdma/ports.h"
#include "link/ucx/state.h"
#include "rig.h"

#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

enum { LINK_ADDRESS_KEY = 8, CHUNK_MAX = 1 << 19 };

static const char address[] = "a worker's address";
static int events = -1;
static const char *link_address_end;

/* A chunk that UCX is receiving. */
static struct {
    ucp_request_param_t params;
    void *into;
    size_t size;
} chunk;

static ucs_status_t worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                                  ucp_worker_h *worker)
{
    (void)params;
    *worker = (ucp_worker_h)context;
    return UCS_OK;
}

static ucs_status_t worker_query(ucp_worker_h worker, ucp_worker_attr_t *facts)
{
    (void)worker;
    facts->address = (ucp_address_t *)address;
    facts->address_length = sizeof address;
    return UCS_OK;
}

static ucs_status_t worker_get_efd(ucp_worker_h worker, int *fd)
{
    (void)worker;
    *fd = events;
    return UCS_OK;
}

/* Chance cannot mend a checksum, so only the address that we gave out may get this far. */
static ucs_status_t ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep)
{
    REQUIRE((const char *)params->address + sizeof address == link_address_end);
    REQUIRE(!memcmp(params->address, address, sizeof address));
    *ep = (ucp_ep_h)worker;
    return UCS_OK;
}

static void end_chunk(ucs_status_t status)
{
    void *into = chunk.into;
    if (!into)
        return;
    chunk.into = NULL;
    memset(into, 0, chunk.size);
    chunk.params.cb.recv_am(&chunk, status, chunk.size, chunk.params.user_data);
}

static void *am_recv_data(ucp_worker_h worker, void *descriptor, void *into, size_t size,
                          const ucp_request_param_t *params)
{
    (void)worker, (void)descriptor;
    memset(into, 0, size);
    if (chunk.into)
        return NULL;
    chunk.params = *params, chunk.into = into, chunk.size = size;
    return &chunk;
}

static void *am_send(ucp_ep_h ep, unsigned id, const void *header, size_t header_size,
                     const void *data, size_t size, const ucp_request_param_t *params)
{
    static char sink[CHUNK_MAX];
    (void)ep, (void)id, (void)header, (void)header_size, (void)params;
    REQUIRE(size <= sizeof sink);
    memcpy(sink, data, size);
    return NULL;
}

static void *ep_close(ucp_ep_h ep, const ucp_request_param_t *params)
{
    (void)ep, (void)params;
    end_chunk(UCS_ERR_CANCELED);
    return NULL;
}

static void ep_print_info(ucp_ep_h ep, FILE *stream)
{
    (void)ep;
    (void)fputs("#  lane[0]:  1:ud_mlx5/card:1.0 md[1]", stream);
}

static const char *status_string(ucs_status_t status)
{
    return status == UCS_OK ? "success" : "failure";
}

/* Serves every call that has only to succeed, or to find nothing. */
static long nothing(void)
{
    return 0;
}

static ucs_status_t init(unsigned major, unsigned minor, const ucp_params_t *params,
                         const ucp_config_t *settings, ucp_context_h *context)
{
    (void)major, (void)minor, (void)params, (void)settings;
    *context = (ucp_context_h)&events;
    return UCS_OK;
}

void __wrap_tow_rdma_list_ports(const tow_config *config, tow_rdma_ports *ports)
{
    (void)config;
    *ports = (tow_rdma_ports){"card:1", ""};
}

bool __wrap_tow_rdma_may_lock(void)
{
    return true;
}

tow_status __wrap_tow_ucx_load(const tow_config *config)
{
    (void)config;
    if (events >= 0)
        return TOW_OK;
    events = eventfd(0, 0);
#define STAND_IN(name) tow_ucx_api.name = (__typeof__(name) *)(void (*)(void))nothing;
    TOW_UCX_FUNCTIONS(STAND_IN)
    tow_ucx_api.ucp_init_version = init;
    tow_ucx_api.ucp_worker_create = worker_create;
    tow_ucx_api.ucp_worker_query = worker_query;
    tow_ucx_api.ucp_worker_get_efd = worker_get_efd;
    tow_ucx_api.ucp_ep_create = ep_create;
    tow_ucx_api.ucp_ep_close_nbx = ep_close;
    tow_ucx_api.ucp_ep_print_info = ep_print_info;
    tow_ucx_api.ucp_am_send_nbx = am_send;
    tow_ucx_api.ucp_am_recv_data_nbx = am_recv_data;
    tow_ucx_api.ucs_status_string = status_string;
    tow_ucx_api.path = "";
    return TOW_OK;
}

typedef struct stranger {
    int socket;
    tow_ucx_label label; /* The next sound one. */
    tow_peer *peer;
} stranger;

static tow_ucx_link *link_to(const stranger *other)
{
    return (tow_ucx_link *)other->peer->link;
}

/* The link's own address is a sound one. It may be cut, lengthened, or have a byte changed. */
static bool attach(tow_link *link, int socket, input *in)
{
    size_t size = choose(in, 8) == 7 ? choose(in, 256) : link->link_address_size;
    char *link_address = calloc(1, size ? size : 1);
    REQUIRE(link_address);
    memcpy(link_address, link->link_address, TOW_MIN(size, link->link_address_size));
    if (size && choose(in, 8) == 7)
        take_bytes(in, &link_address[choose(in, (unsigned)size)], 1);
    if (size == link->link_address_size)
        memcpy(link_address + LINK_ADDRESS_KEY, (const char *)link->link_address + LINK_ADDRESS_KEY,
               sizeof(uint64_t));
    bool sound = size == link->link_address_size && !memcmp(link_address, link->link_address, size);
    link_address_end = link_address + size;
    tow_status status = link->methods->attach(link, socket, link_address, size);
    free(link_address);
    REQUIRE(status == (sound ? TOW_OK : TOW_CONNECT_ERROR));
    return sound;
}

static void send_frame(stranger *other, const tow_ucx_label *label, const tow_span *payload,
                       size_t size)
{
    char *packet = calloc(1, size ? size : 1);
    REQUIRE(packet);
    memcpy(packet, label, TOW_MIN(size, sizeof *label));
    if (size > sizeof *label)
        tow_span_read(payload, 0, packet + sizeof *label,
                      TOW_MIN(size - sizeof *label, payload->size));
    tow_ucx_on_frame(link_to(other)->worker, NULL, 0, packet, size, &(ucp_am_recv_param_t){0});
    free(packet);
    other->label.sequence = link_to(other)->received;
}

static bool connect_to(stranger *other, input *in)
{
    tow_link *link;
    int sockets[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets) == 0);
    *other = (stranger){.socket = sockets[1]};
    tow_engine_lock(&rig_node->engine);
    REQUIRE(tow_ucx_prepare(&rig_node->cm.ucx, 1, &link) == TOW_OK);
    memcpy(&other->label.key, (const char *)link->link_address + LINK_ADDRESS_KEY,
           sizeof other->label.key);
    if (attach(link, sockets[0], in)) {
        other->peer = rig_add_peer(link, choose(in, 2));
        for (size_t i = 0; i < TOW_COUNT(opening_frames); i++) {
            other->label.frame = opening_frames[i];
            send_frame(other, &other->label, NULL, sizeof other->label);
        }
    } else {
        link->methods->discard(link);
        close(sockets[0]);
    }
    tow_engine_unlock(&rig_node->engine);
    rig_drive();
    return other->peer;
}

static uint64_t seldom(input *in)
{
    return choose(in, 16) == 15 ? take_number(in) : 0;
}

static const tow_transfer *awaited(const stranger *other)
{
    static const tow_transfer none = {.size = 100};
    const tow_transfer *inbound = rig_inbound(other->peer->link);
    return inbound ? inbound : &none;
}

static size_t take_length(const tow_transfer *transfer, input *in)
{
    return (choose(in, 2) ? take_number(in) : transfer->size - transfer->done + seldom(in)) %
           CHUNK_MAX;
}

static void send_chunk(stranger *other, tow_ucx_label *label, input *in)
{
    const tow_transfer *transfer = awaited(other);
    label->frame = (tow_frame){.data = {TOW_FRAME_DATA, .transfer = transfer->id + seldom(in),
                                        .offset = transfer->done + seldom(in)}};
    size_t header_size = sizeof *label - seldom(in) % (sizeof *label + 1);
    ucp_am_recv_param_t info = {.recv_attr = seldom(in) ? 0 : UCP_AM_RECV_ATTR_FLAG_RNDV};
    tow_ucx_on_chunk(link_to(other)->worker, (char *)(label + 1) - header_size, header_size, NULL,
                     take_length(transfer, in), &info);
}

static void act_remotely(stranger *other, input *in)
{
    tow_ucx_label label = {
        other->label.key + seldom(in), other->label.sequence + seldom(in), {.kind = 0}};
    unsigned choice = choose(in, 16);
    tow_span payload;
    if (choice == 15) {
        shutdown(other->socket, SHUT_RDWR);
    } else if (choice == 14) {
        send(other->socket, "", 1, MSG_NOSIGNAL);
    } else if (choice >= 12) {
        end_chunk(seldom(in) ? UCS_ERR_CONNECTION_RESET : UCS_OK);
    } else if (choice >= 9) {
        send_chunk(other, &label, in);
    } else {
        label.frame = take_frame(other->peer, in, &payload);
        size_t size = sizeof label + payload.size;
        send_frame(other, &label, &payload, choice == 6 ? take_number(in) % CHUNK_MAX : size);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    input in = {bytes, size};
    stranger other;
    rig_start(&in);
    for (bool connected = connect_to(&other, &in); connected && in.left;) {
        unsigned choice = choose(&in, 8);
        if (choice % 2) {
            rig_act(&in, other.peer);
        } else if (other.peer->link) {
            tow_engine_lock(&rig_node->engine);
            act_remotely(&other, &in);
            tow_engine_unlock(&rig_node->engine);
        }
        if (choice < 6)
            rig_drive();
    }
    rig_finish();
    REQUIRE(!chunk.into);
    close(other.socket);
    return 0;
}
