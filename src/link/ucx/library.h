/* UCX is loaded at run time, so that one build serves every version from 1.13 on, and so that a
 * program that uses no RDMA does not need it. */
#ifndef TOW_LINK_UCX_LIBRARY_H
#define TOW_LINK_UCX_LIBRARY_H

#include "core/config.h"

#include <ucm/api/ucm.h>
#include <ucp/api/ucp.h>

#define TOW_UCX_FUNCTIONS(X)                                                                       \
    X(ucp_get_version)                                                                             \
    X(ucp_config_read)                                                                             \
    X(ucp_config_modify)                                                                           \
    X(ucp_config_release)                                                                          \
    X(ucp_init_version)                                                                            \
    X(ucp_cleanup)                                                                                 \
    X(ucp_context_print_info)                                                                      \
    X(ucp_worker_create)                                                                           \
    X(ucp_worker_destroy)                                                                          \
    X(ucp_worker_query)                                                                            \
    X(ucp_worker_release_address)                                                                  \
    X(ucp_worker_get_efd)                                                                          \
    X(ucp_worker_arm)                                                                              \
    X(ucp_worker_progress)                                                                         \
    X(ucp_worker_set_am_recv_handler)                                                              \
    X(ucp_ep_create)                                                                               \
    X(ucp_ep_close_nbx)                                                                            \
    X(ucp_ep_query)                                                                                \
    X(ucp_ep_print_info)                                                                           \
    X(ucp_ep_evaluate_perf)                                                                        \
    X(ucp_am_send_nbx)                                                                             \
    X(ucp_am_recv_data_nbx)                                                                        \
    X(ucp_mem_map)                                                                                 \
    X(ucp_mem_unmap)                                                                               \
    X(ucp_rkey_pack)                                                                               \
    X(ucp_rkey_buffer_release)                                                                     \
    X(ucp_ep_rkey_unpack)                                                                          \
    X(ucp_rkey_destroy)                                                                            \
    X(ucp_get_nbx)                                                                                 \
    X(ucp_put_nbx)                                                                                 \
    X(ucp_ep_flush_nbx)                                                                            \
    X(ucp_request_check_status)                                                                    \
    X(ucp_request_free)                                                                            \
    X(ucm_vm_munmap)                                                                               \
    X(ucs_status_string)

typedef struct tow_ucx_library {
#define TOW_UCX_POINTER(name) __typeof__(name) *name;
    TOW_UCX_FUNCTIONS(TOW_UCX_POINTER)
#undef TOW_UCX_POINTER
    unsigned major, minor, release;
    const char *path;
} tow_ucx_library;

/* Filled by the first tow_ucx_load() that succeeds, and never changed. */
extern tow_ucx_library tow_ucx_api;

/* Any thread; needs no engine. Fails with TOW_UNSUPPORTED. */
tow_status tow_ucx_load(const tow_config *config);

/* The status as text, with the last warning that UCX logged on this thread, which it clears. */
const char *tow_ucx_explain(ucs_status_t status);
void tow_ucx_clear_warning(void);

/* Reports that UCX could not do `action` on `devices`. */
tow_status tow_ucx_fail(const char *action, const char *devices, ucs_status_t status);

/* UCX's own errors do not tell when descriptors have run out, and some of its paths abort then. So
 * this checks, before UCX is asked, that there are enough for a context, a worker and a link. */
tow_status tow_ucx_check_descriptors(void);

#endif
