#include "bulk/gpu/virtual.h"
#include "bulk/gpu/ipc.h"

#include <unistd.h>

void tow_virtual_ask(tow_gpu_pipeline *pipeline)
{
    tow_link *link = pipeline->peer->link;
    if (pipeline->imports.asked || tow_peer_state_of(pipeline->peer) != TOW_PEER_OPEN)
        return;
    TOW_LIST_EACH (entry, &pipeline->imports.all) {
        tow_gpu_import *import = TOW_CONTAINER_OF(entry, tow_gpu_import, link);
        if (!import->theirs.allocation.block_id || import->data || import->failed)
            continue;
        import->references++;
        pipeline->imports.asked = import;
        link->fd_passing->expect(link);
        tow_peer_signal(pipeline->peer, &(tow_frame){.kind = TOW_FRAME_WANT_FD},
                        &import->theirs.allocation, sizeof import->theirs.allocation);
        return;
    }
}

/* Only a trusted peer on this host has been offered a block. */
bool tow_virtual_on_want(tow_gpu_pipeline *pipeline, const void *payload, size_t size)
{
    if (!pipeline->offered_virtual || pipeline->exporting_fd ||
        size != sizeof pipeline->fd_export.block)
        return false;
    memcpy(&pipeline->fd_export.block, payload, size);
    pipeline->exporting_fd = true;
    tow_gpu_export_fd(&pipeline->fd_export);
    return true;
}

static void send_if_exported(tow_gpu_pipeline *pipeline)
{
    tow_link *link = pipeline->peer->link;
    tow_status status = tow_gpu_poll(&pipeline->fd_export.request);
    if (status == TOW_PENDING) {
        tow_gpu_pipeline_passes(pipeline, status);
        return;
    }
    if (status == TOW_OK) {
        link->fd_passing->send(link, pipeline->fd_export.fd);
        close(pipeline->fd_export.fd);
    } else {
        tow_ipc_note_failure(pipeline);
    }
    pipeline->exporting_fd = false;
    tow_gpu_pipeline_say(pipeline, (tow_frame){.kind = TOW_FRAME_FD_SENT});
}

static void end_import(tow_gpu_pipeline *pipeline)
{
    tow_gpu_import *import = pipeline->imports.asked;
    import->failed = !import->data;
    if (import->failed)
        tow_ipc_note_failure(pipeline);
    pipeline->imports.asked = NULL;
    pipeline->imports.mapping = false;
    pipeline->steps++;
    tow_imports_put(pipeline, import);
    tow_virtual_ask(pipeline);
}

bool tow_virtual_on_sent(tow_gpu_pipeline *pipeline)
{
    tow_link *link = pipeline->peer->link;
    if (!pipeline->imports.asked || pipeline->imports.mapping)
        return false;
    int fd = link->fd_passing->take(link);
    if (fd >= 0) {
        pipeline->imports.mapping = true;
        tow_gpu_import_fd(pipeline->imports.asked, fd);
    } else {
        tow_set_error("no descriptor of its memory came: it was freed, or `ulimit -n` is too low");
        end_import(pipeline);
    }
    return true;
}

void tow_virtual_pump(tow_gpu_pipeline *pipeline)
{
    if (!tow_gpu_pipeline_usable(pipeline))
        return;
    if (pipeline->exporting_fd)
        send_if_exported(pipeline);
    if (!pipeline->imports.mapping)
        return;
    if (tow_gpu_import_poll(pipeline->imports.asked) == TOW_PENDING)
        tow_gpu_pipeline_passes(pipeline, TOW_PENDING);
    else
        end_import(pipeline);
}

bool tow_virtual_end(tow_gpu_pipeline *pipeline)
{
    if (!tow_gpu_cancel(&pipeline->fd_export.request))
        return false;
    if (pipeline->exporting_fd && tow_gpu_poll(&pipeline->fd_export.request) == TOW_OK)
        close(pipeline->fd_export.fd);
    pipeline->exporting_fd = false;
    return true;
}
