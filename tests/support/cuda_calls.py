"""Calls of the dry-run GPU's runtime and driver, without torch."""

import ctypes
from ctypes import byref, c_int64, c_size_t, c_void_p

INVALID_VALUE = 1
OUT_OF_MEMORY = 2


def status(name, *args):
    """Calls the stand-in. Integers go as 64 bits."""
    wide = (c_size_t(arg) if isinstance(arg, int) else arg for arg in args)
    return getattr(ctypes.CDLL(None), name)(*wide)


def call(name, *args):
    assert status(name, *args) == 0, name


def create(name, *args):
    made = c_void_p()
    call(name, byref(made), *args)
    return made.value


def pinned(size):
    return create("cudaHostAlloc", size, 0)


def on_device(value, size=8):
    start = create("cudaMalloc", size)
    call("cudaMemset", start, value, size)
    return start


def new_stream(*, blocking=False):
    return create("cudaStreamCreateWithFlags", not blocking)


def record(stream):
    event = create("cudaEventCreate")
    call("cudaEventRecord", event, stream)
    return event


def copy(to, source, size, stream=0):
    call("cudaMemcpyAsync", to, source, size, 4, stream)


def download(value, stream, size=8):
    host = pinned(size)
    copy(host, on_device(value, size), size, stream)
    return host


def read_device(start, size=8):
    back = ctypes.create_string_buffer(size)
    call("cudaMemcpy", back, start, size, 4)
    return back.raw


def address_of(mapping):
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def host_figures():
    total, taken = c_int64(), c_int64()
    call("vramgov_dryrun_host", byref(total), byref(taken))
    return total.value, taken.value
