/* System calls that the os module lacks in a Python that was built for an old C library, as conda's
 * is. */
#include "ext.h"

#include <sys/mman.h>
#include <sys/syscall.h>

static PyObject *descriptor_or_error(long fd)
{
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

PyObject *system_memfd_create(PyObject *module UNUSED, PyObject *name)
{
    const char *text;
    return PyArg_Parse(name, "s", &text) ? descriptor_or_error(memfd_create(text, MFD_CLOEXEC))
                                         : NULL;
}

PyObject *system_pidfd_open(PyObject *module UNUSED, PyObject *process)
{
    int pid;
    return PyArg_Parse(process, "i", &pid) ? descriptor_or_error(syscall(SYS_pidfd_open, pid, 0))
                                           : NULL;
}
