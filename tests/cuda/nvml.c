/* A stand-in for libnvidia-ml.so.1, without which UCX's CUDA module does not load. It says that it
 * cannot start, which UCX takes for a host without NVLink. */
enum { DRIVER_NOT_LOADED = 9 };

int nvmlInit_v2(void)
{
    return DRIVER_NOT_LOADED;
}

const char *nvmlErrorString(int error)
{
    (void)error;
    return "it is a stand-in";
}
