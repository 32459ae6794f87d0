"""Restrictions that a process puts on itself."""

import ctypes
import errno
import os
import platform
import socket
import struct

from harness.network import require

NOBODY = 65534
SOCKET_CALL = {"x86_64": 41, "aarch64": 198}
CROSS_PROCESS_COPIES = {"x86_64": (310, 311), "aarch64": (270, 271)}


def forbid_cross_process_copies(*, kill=False):
    """A seccomp filter like Docker's, for this thread and those that it starts.

    With `kill` it is like systemd's, which ends the process.
    """
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    allow, fail = 0x7FFF0000, 0x80000000 if kill else 0x00050000 | errno.EPERM
    read, write = CROSS_PROCESS_COPIES[platform.machine()]
    rules = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 2, 0, read),
        (jump_if_equal, 1, 0, write),
        (answer, 0, 0, allow),
        (answer, 0, 0, fail),
    ]
    libc, word = _install(rules), ctypes.c_ulong
    if not kill:
        assert libc.syscall(word(read), *[word(0)] * 6) == -1
        assert ctypes.get_errno() == errno.EPERM


def forbid_socket_family(name):
    """A seccomp filter like that of systemd's RestrictAddressFamilies."""
    load, jump_if_equal, answer, first_argument = 0x20, 0x15, 0x06, 16
    _install(
        [
            (load, 0, 0, 0),
            (jump_if_equal, 0, 2, SOCKET_CALL[platform.machine()]),
            (load, 0, 0, first_argument),
            (jump_if_equal, 1, 0, getattr(socket, name)),
            (answer, 0, 0, 0x7FFF0000),
            (answer, 0, 0, 0x00050000 | errno.EAFNOSUPPORT),
        ]
    )


def _install(rules):
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    libc, word = ctypes.CDLL(None, use_errno=True), ctypes.c_ulong
    no_new_privileges, set_seccomp = 38, 22
    assert libc.prctl(no_new_privileges, word(1), word(0), word(0), word(0)) == 0
    assert libc.prctl(set_seccomp, word(2), program) == 0
    return libc


def drop_root():
    os.setgid(NOBODY)
    os.setuid(NOBODY)


def yama_stand_in(scope):
    """A command prefix under which Yama's setting reads as `scope`, though nothing enforces it."""
    folder = "/proc/sys/kernel"
    script = (
        f"mount -t tmpfs tmpfs {folder} && mkdir {folder}/yama && "
        f'echo {scope} >{folder}/yama/ptrace_scope && exec "$@"'
    )
    prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
    require(*prefix, "true")
    return prefix
