/* The sources of this process. Their lock comes after a node's. */
#include "gpu/gpu.h"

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
    *source = (tow_gpu_source){.id = ++last_id, .span = span};
    tow_list_append(&sources, &source->link);
    pthread_mutex_unlock(&mutex);
}

bool tow_gpu_source_remove(tow_gpu_source *source)
{
    if (!source->id)
        return true;
    pthread_mutex_lock(&mutex);
    tow_list_remove(&source->link);
    if (!source->readers)
        source->id = 0;
    pthread_mutex_unlock(&mutex);
    return !source->id;
}

tow_gpu_source *tow_gpu_source_acquire(uint64_t id)
{
    tow_gpu_source *found = NULL;
    pthread_mutex_lock(&mutex);
    TOW_LIST_EACH (entry, &sources)
        if (TOW_CONTAINER_OF(entry, tow_gpu_source, link)->id == id)
            found = TOW_CONTAINER_OF(entry, tow_gpu_source, link);
    if (found)
        found->readers++;
    pthread_mutex_unlock(&mutex);
    return found;
}

void tow_gpu_source_release(tow_gpu_source *source)
{
    pthread_mutex_lock(&mutex);
    source->readers--;
    pthread_mutex_unlock(&mutex);
}
