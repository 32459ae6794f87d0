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
        if (import->data || import->failed)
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
    tow_link *link = pipeline->peer->link;
    tow_gpu_allocation block;
    int fd;
    if (!pipeline->offered_virtual || size != sizeof block)
        return false;
    memcpy(&block, payload, size);
    if (tow_gpu_export_fd(&block, &fd) == TOW_OK) {
        link->fd_passing->send(link, fd);
        close(fd);
    } else {
        tow_ipc_note_failure(pipeline);
    }
    tow_gpu_pipeline_say(pipeline, (tow_frame){.kind = TOW_FRAME_FD_SENT});
    return true;
}

bool tow_virtual_on_sent(tow_gpu_pipeline *pipeline)
{
    tow_link *link = pipeline->peer->link;
    tow_gpu_import *import = pipeline->imports.asked;
    if (!import)
        return false;
    int fd = link->fd_passing->take(link);
    if (fd >= 0) {
        tow_gpu_import_fd(import, fd);
        close(fd);
    } else {
        tow_set_error("no descriptor of its memory came: it was freed, or `ulimit -n` is too low");
    }
    import->failed = !import->data;
    if (import->failed)
        tow_ipc_note_failure(pipeline);
    pipeline->imports.asked = NULL;
    tow_imports_put(pipeline, import);
    tow_virtual_ask(pipeline);
    return true;
}
