"""As much of CuPy as convserve uses, over the stand-in runtime. CuPy itself needs a real driver."""

import ctypes
from ctypes import byref, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

_ANY_WAY = 4
_runtime = ctypes.CDLL("libcudart.so.13")
_runtime.cudaGetErrorString.restype = ctypes.c_char_p


def _copy(target, source, size, *_):
    _runtime.cudaMemcpyAsync(c_void_p(target), c_void_p(source), c_size_t(size), _ANY_WAY)


def empty(shape, dtype):
    like, address = np.empty(shape, dtype), c_void_p()
    _runtime.cudaMalloc(byref(address), c_size_t(like.nbytes))
    data = SimpleNamespace(
        ptr=address.value, copy_from_host_async=lambda *what: _copy(address.value, *what)
    )
    return SimpleNamespace(data=data, shape=like.shape, strides=like.strides, dtype=like.dtype)


class Device:
    def __init__(self, number):
        self.number = number

    def use(self):
        if _runtime.cudaSetDevice(self.number):
            raise RuntimeError(_runtime.cudaGetErrorString().decode())


class Event:
    def __init__(self, **options):
        self.synchronize = _runtime.cudaEventSynchronize


class Stream:
    def __init__(self, non_blocking):
        _runtime.cudaStreamCreate(byref(handle := c_void_p()))
        self.ptr = handle.value

    def record(self, event=None):
        return event or Event()

    def wait_event(self, event):
        _runtime.cudaStreamWaitEvent()


def RawKernel(*source):
    return lambda *arguments, stream: _runtime.cudaLaunchKernel()


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    runtime=SimpleNamespace(memcpyAsync=_copy, memcpyDefault=_ANY_WAY),
)
