/* The reader's side of a window to a GPU region. */
#include "bulk/gpu/read.h"
#include "bulk/gpu/window_key.h"

/* After a failure to map, reads go to the owner for this long. */
#define REST (100 * TOW_MS)

typedef struct gpu_window {
    tow_window base;
    tow_gpu_pipeline *pipeline;
    uint64_t id, failed_at;
    tow_gpu_key_head head;
    tow_span span; /* In the owner's address space, and in ours once it is `mapped`. */
    int device;    /* That it is mapped for. */
    bool mapped;
    size_t imported;
    tow_gpu_import **imports;
    tow_gpu_export exports[];
} gpu_window;

void tow_gpu_windows_init(tow_gpu_windows *windows)
{
    tow_list_init(&windows->unready_grants);
    tow_list_init(&windows->waiting);
}

static void put_imports(gpu_window *window)
{
    while (window->imported)
        tow_imports_put(window->pipeline, window->imports[--window->imported]);
}

static void close_window(tow_window *base)
{
    gpu_window *window = (gpu_window *)base;
    put_imports(window);
    free((void *)window->imports);
    free(window->span.pieces);
    free(window);
}

static size_t export_of(const gpu_window *window, const tow_piece *piece, size_t guess)
{
    struct iovec place = {piece->data, piece->size};
    return tow_ipc_find(window->exports, window->head.exports, place, guess);
}

/* False unless the pieces lie in the exports, and add up to `size`. */
static bool read_pieces(gpu_window *window, const char *places, uint64_t size)
{
    tow_span *span = &window->span;
    for (size_t at = 0; span->count < window->head.pieces; span->count++) {
        struct iovec place;
        memcpy(&place, places + span->count * sizeof place, sizeof place);
        span->pieces[span->count] = (tow_piece){place.iov_base, span->size, place.iov_len};
        at = export_of(window, &span->pieces[span->count], at);
        if (at == window->head.exports || !place.iov_len || place.iov_len > size - span->size)
            return false;
        span->size += place.iov_len;
    }
    return span->size == size;
}

static tow_window *open_window(tow_link *link, uint64_t id, uint64_t size, const char *key,
                               size_t key_size)
{
    tow_gpu_key_head head = {0};
    if (key_size >= sizeof head)
        memcpy(&head, key, sizeof head);
    size_t exports_size = head.exports * sizeof(tow_gpu_export);
    if (head.epoch >= TOW_REGION_EPOCHS || !head.exports || !head.pieces ||
        key_size != sizeof head + exports_size + head.pieces * sizeof(struct iovec))
        return NULL;
    tow_gpu_pipeline *pipeline = tow_gpu_pipeline_of(link->user);
    gpu_window *window = pipeline ? malloc(sizeof *window + exports_size) : NULL;
    if (!window)
        return NULL;
    *window = (gpu_window){.base.link = link, .pipeline = pipeline, .id = id, .head = head};
    memcpy(window->exports, key + sizeof head, exports_size);
    window->span.pieces = malloc(head.pieces * sizeof(tow_piece));
    window->imports = (tow_gpu_import **)malloc(head.exports * sizeof(tow_gpu_import *));
    if (window->span.pieces && window->imports &&
        read_pieces(window, key + sizeof head + exports_size, size))
        return &window->base;
    close_window(&window->base);
    return NULL;
}

static tow_status give_up(gpu_window *window)
{
    window->failed_at = tow_now();
    put_imports(window);
    return TOW_IMPORT_LATER;
}

static tow_status get_imports(gpu_window *window, int device)
{
    if (tow_now() - window->failed_at < REST || (window->imported && device != window->device))
        return TOW_IMPORT_LATER;
    window->device = device;
    for (; window->imported < window->head.exports; window->imported++) {
        tow_status status =
            tow_imports_get(window->pipeline, device, &window->exports[window->imported],
                            &window->imports[window->imported]);
        if (status == TOW_PENDING)
            return status;
        if (status != TOW_OK && status != TOW_IMPORT_LATER)
            tow_ipc_note_failure(window->pipeline);
        if (status != TOW_OK)
            return give_up(window);
    }
    return TOW_OK;
}

/* The window keeps its imports while their descriptors are on their way. */
tow_status tow_gpu_window_map(tow_window *base, int device)
{
    gpu_window *window = (gpu_window *)base;
    if (window->mapped)
        return device == window->device ? TOW_OK : TOW_IMPORT_LATER;
    tow_status status = get_imports(window, device);
    if (status != TOW_OK)
        return status;
    for (size_t i = 0; i < window->imported; i++)
        if (!window->imports[i]->data)
            return window->imports[i]->failed ? give_up(window) : TOW_IMPORT_LATER;
    for (size_t i = 0, at = 0; i < window->span.count; i++) {
        tow_piece *piece = &window->span.pieces[i];
        at = export_of(window, piece, at);
        piece->data = window->imports[at]->data +
                      ((uintptr_t)piece->data - window->exports[at].allocation.start);
    }
    window->mapped = true;
    return TOW_OK;
}

static tow_window_view view(const tow_window *base)
{
    const gpu_window *window = (const gpu_window *)base;
    return (tow_window_view){window->mapped ? &window->span : NULL, window->id, window->head.epoch};
}

const tow_window_methods tow_gpu_window_methods = {.grant = tow_gpu_key_grant,
                                                   .revoke = tow_gpu_key_revoke,
                                                   .open = open_window,
                                                   .suits = tow_gpu_read_suits,
                                                   .step = tow_gpu_read_step,
                                                   .close = close_window,
                                                   .view = view};
