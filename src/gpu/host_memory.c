#include "gpu/host_memory.h"

#include "core/process.h"
#include "gpu/driver.h"

#include <search.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct registration {
    tow_host_mapping mapping;
    tow_gpu_request registering, closing;
    bool registered;
    int device; /* That was last asked for. */
    char *for_kernels[TOW_GPUS_MAX];
} registration;

/* It comes after a node's lock. A process takes it only once CUDA is in use, and so never in the
 * child of a fork. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *registrations;
static _Atomic bool any;

static int compare(const void *one, const void *other)
{
    uintptr_t a = (uintptr_t)((const tow_host_mapping *)one)->data,
              b = (uintptr_t)((const tow_host_mapping *)other)->data;
    return (a > b) - (a < b);
}

static registration *find(const tow_host_mapping *mapping)
{
    void *found = tfind(mapping, &registrations, compare);
    return found ? *(registration **)found : NULL;
}

static tow_status run_register(tow_gpu_request *request)
{
    enum { REGISTER_READ_ONLY = 8 };
    registration *one = TOW_CONTAINER_OF(request, registration, registering);
    const tow_host_mapping *mapping = &one->mapping;
    size_t size = mapping->size + -mapping->size % (size_t)getpagesize();
    unsigned flags = TOW_CUDA_PORTABLE_AND_MAPPED | (mapping->read_only ? REGISTER_READ_ONLY : 0);
    char *for_kernel = NULL;
    tow_gpu_visit visit = tow_gpu_enter(one->device);
    int result = one->registered ? 0 : tow_cuda.cuMemHostRegister(mapping->data, size, flags);
    one->registered = !result;
    if (!result)
        result = tow_cuda.cuMemHostGetDevicePointer(&for_kernel, mapping->data, 0);
    tow_gpu_leave(visit);
    one->for_kernels[one->device] = result ? NULL : for_kernel;
    return result ? tow_fail(TOW_UNSUPPORTED, "CUDA does not register its host memory (%s)",
                             tow_cuda_error_name(result))
                  : TOW_OK;
}

static registration *add(tow_host_mapping mapping)
{
    registration *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    *made = (registration){.mapping = mapping};
    any = true;
    if (tsearch(made, &registrations, compare))
        return made;
    free(made);
    return NULL;
}

tow_status tow_host_mapping_register(tow_host_mapping mapping, int device, char **for_kernel)
{
    pthread_mutex_lock(&mutex);
    registration *one = find(&mapping);
    if (!one)
        one = add(mapping);
    tow_status status = one ? tow_gpu_poll(&one->registering) : tow_fail_memory();
    if (one && status == TOW_OK)
        *for_kernel = one->for_kernels[device];
    if (one && status == TOW_OK && !*for_kernel) {
        one->device = device;
        tow_gpu_submit(&one->registering, run_register);
        status = TOW_PENDING;
    }
    pthread_mutex_unlock(&mutex);
    return status;
}

static void *unregister_and_unmap(void *argument)
{
    registration *old = argument;
    if (old->registered) {
        tow_gpu_visit visit = tow_gpu_enter(old->device);
        tow_cuda.cuMemHostUnregister(old->mapping.data);
        tow_gpu_leave(visit);
    }
    munmap(old->mapping.data, old->mapping.size);
    free(old);
    return NULL;
}

/* By the time that this runs, `registering` has ended. To unregister may wait for the whole GPU. */
static tow_status start_closing(tow_gpu_request *request)
{
    tow_run_aside(unregister_and_unmap, TOW_CONTAINER_OF(request, registration, closing));
    return TOW_OK;
}

void tow_host_mapping_unmap(char *data, size_t size)
{
    registration *old = NULL;
    if (any && tow_cuda_usable()) {
        pthread_mutex_lock(&mutex);
        old = find(&(tow_host_mapping){.data = data});
        if (old)
            tdelete(old, &registrations, compare);
        pthread_mutex_unlock(&mutex);
    }
    if (old)
        tow_gpu_submit_detached(&old->closing, start_closing);
    else
        munmap(data, size);
}
