/* The sources of this process, and the lock that keeps each in place while it is read.
 *
 * The lock comes after a node's, and is never held across a wait for the GPU. */
#include "gpu/driver.h"

#include <pthread.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static tow_list sources = {&sources, &sources};
static uint64_t last_id;

uint64_t tow_gpu_sources_identity(void)
{
    return (uintptr_t)&sources;
}

void tow_gpu_source_add(tow_gpu_source *source, const tow_span *span)
{
    pthread_mutex_lock(&mutex);
    *source = (tow_gpu_source){.id = ++last_id, .span = span, .reader = -1};
    tow_list_append(&sources, &source->link);
    pthread_mutex_unlock(&mutex);
}

void tow_gpu_source_remove(tow_gpu_source *source, bool maybe_in_use)
{
    if (!source->id)
        return;
    pthread_mutex_lock(&mutex);
    tow_list_remove(&source->link);
    pthread_mutex_unlock(&mutex);
    source->id = 0;
    if (!maybe_in_use || source->reader < 0)
        return;
    tow_gpu_visit visit = tow_gpu_enter(source->reader);
    tow_cuda.cuStreamSynchronize(tow_gpus[source->reader].streams[TOW_STREAM_IN]);
    tow_gpu_leave(visit);
}

const tow_span *tow_gpu_source_lock(uint64_t id, int reader)
{
    pthread_mutex_lock(&mutex);
    TOW_LIST_EACH (entry, &sources) {
        tow_gpu_source *source = TOW_CONTAINER_OF(entry, tow_gpu_source, link);
        if (source->id == id) {
            source->reader = reader;
            return source->span;
        }
    }
    pthread_mutex_unlock(&mutex);
    return NULL;
}

void tow_gpu_source_unlock(void)
{
    pthread_mutex_unlock(&mutex);
}
