/* The calls of the driver that UCX's CUDA module makes, and towline does not. With them that
 * module can load, so a test can tell that towline keeps it out. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_SUPPORTED = 801 };

int cuCtxGetCurrent(int **context);
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument);
int cuMemcpyAsync(char *to, char *from, size_t size, void *stream);
int cuPointerGetAttributes(unsigned count, const int *attributes, void **answers, char *address);
int cuStreamCreateWithPriority(void **made, unsigned flags, int priority);

/* x86-64 and Arm pass arguments in a way that lets a function ignore them. */
#define ALWAYS(result, name)                                                                       \
    int name(void)                                                                                 \
    {                                                                                              \
        return result;                                                                             \
    }

ALWAYS(0, cuDevicePrimaryCtxRelease_v2)
ALWAYS(0, cuPointerSetAttribute)
ALWAYS(0, cuStreamDestroy_v2)
ALWAYS(NOT_SUPPORTED, cuMemAllocManaged)
ALWAYS(NOT_SUPPORTED, cuMemCreate)
ALWAYS(NOT_SUPPORTED, cuMemGetAllocationGranularity)
ALWAYS(NOT_SUPPORTED, cuMemGetAllocationPropertiesFromHandle)
ALWAYS(NOT_SUPPORTED, cuMemPoolDestroy)
ALWAYS(NOT_SUPPORTED, cuMemPoolExportPointer)
ALWAYS(NOT_SUPPORTED, cuMemPoolExportToShareableHandle)
ALWAYS(NOT_SUPPORTED, cuMemPoolImportFromShareableHandle)
ALWAYS(NOT_SUPPORTED, cuMemPoolImportPointer)
ALWAYS(NOT_SUPPORTED, cuMemPoolSetAccess)
ALWAYS(NOT_SUPPORTED, cuMemRangeGetAttribute)
ALWAYS(NOT_SUPPORTED, cuMemcpyHtoD_v2)

int cuCtxGetDevice(int *device)
{
    int *context;
    cuCtxGetCurrent(&context);
    *device = context ? *context : -1;
    return context ? 0 : INVALID_CONTEXT;
}

int cuCtxGetId(int *context, unsigned long long *id)
{
    if (!context)
        cuCtxGetCurrent(&context);
    *id = (uintptr_t)context;
    return context ? 0 : INVALID_CONTEXT;
}

int cuDeviceGetCount(int *count)
{
    *count = 2;
    return 0;
}

int cuDeviceGetName(char *name, int capacity, int device)
{
    (void)snprintf(name, (size_t)capacity, "Stand-in %d", device);
    return 0;
}

int cuDeviceGetUuid(char *uuid, int device)
{
    memset(uuid, 1 + device, 16);
    return 0;
}

int cuDeviceGetUuid_v2(char *uuid, int device)
{
    return cuDeviceGetUuid(uuid, device);
}

int cuDeviceTotalMem_v2(size_t *size, int device)
{
    (void)device;
    *size = (size_t)16 << 30;
    return 0;
}

int cuGetErrorString(int error, const char **text)
{
    *text = error == NOT_SUPPORTED ? "the stand-in lacks it" : "the stand-in refuses it";
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found)
{
    (void)name, (void)version, (void)flags;
    *function = NULL;
    if (found)
        *found = 1;
    return NOT_FOUND;
}

int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t size, void *stream)
{
    return cuMemcpyAsync(to, from, size, stream);
}

int cuPointerGetAttribute(void *answer, int attribute, char *address)
{
    return cuPointerGetAttributes(1, &attribute, &answer, address);
}

int cuStreamCreate(void **made, unsigned flags)
{
    return cuStreamCreateWithPriority(made, flags, 0);
}

typedef struct callback {
    void (*function)(void *stream, int result, void *user);
    void *stream, *user;
} callback;

static void call_back(void *argument)
{
    callback *call = argument;
    call->function(call->stream, 0, call->user);
    free(call);
}

int cuStreamAddCallback(void *stream, void (*function)(void *, int, void *), void *user)
{
    callback *call = malloc(sizeof *call);
    *call = (callback){function, stream, user};
    return cuLaunchHostFunc(stream, call_back, call);
}
