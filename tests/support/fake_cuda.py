"""Runs the CUDA path without a GPU, on torch's fake tensors and over the stand-in driver.

Fake tensors have shapes, types and devices, and no values. They catch a CPU tensor among CUDA ones,
and let a test count transfers and see which stream each operation was queued on.
"""

import ctypes
import sys
import threading
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raypipe.decode.nvdec import backend, session


class Operation(NamedTuple):
    name: str
    """A kernel's, or "upload", "download", "record_event", "wait_event" or "record_stream"."""
    stream: object
    dtypes: frozenset = frozenset()


class FakeCuda:
    """Stands for `torch.cuda`, with a current device and stream for each thread as in CUDA."""

    def __init__(self, standin, monkeypatch):
        self.log, self._driver = [], standin.cuda
        self._local, self._mode = threading.local(), FakeTensorMode(allow_non_fake_inputs=True)
        self.default_stream = self.Stream()
        cuda = self

        class Torch:
            def __getattr__(self, name):
                return cuda if name == "cuda" else getattr(torch, name)

        for module in (backend, session):
            monkeypatch.setattr(module, "torch", Torch())
        monkeypatch.setattr(session.dlpack, "from_dlpack", _device_tensor)
        # Only raypipe may believe in the GPU, as torch would try to start it.
        monkeypatch.setattr(torch.cuda, "is_available", _is_asked_by_raypipe)
        monkeypatch.setattr(
            FakeTensor,
            "record_stream",
            lambda _, stream: self.log.append(Operation("record_stream", stream)),
            raising=False,
        )

    def is_available(self):
        return True

    def Stream(self, gpu=0):
        context, handle = ctypes.c_void_p(), ctypes.c_void_p()
        self._driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        self._driver.cuCtxPushCurrent_v2(context)
        self._driver.cuStreamCreate(ctypes.byref(handle), 0)
        self._driver.cuCtxPopCurrent_v2(None)
        return _Stream(handle.value, self.log)

    def current_stream(self, device=None):
        return getattr(self._local, "stream", self.default_stream)

    @contextmanager
    def stream(self, stream):
        before, self._local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._local.stream = before

    @contextmanager
    def active(self):
        """Make this thread's tensors fake, and log its work on the GPU."""
        with self._mode, _Logger(self):
            yield

    def names(self):
        return [operation.name for operation in self.log]


class _Stream:
    def __init__(self, handle, log):
        self.cuda_stream, self._log = handle, log

    def record_event(self):
        self._log.append(Operation("record_event", self))
        return object()

    def wait_event(self, event):
        self._log.append(Operation("wait_event", self))


def _is_asked_by_raypipe():
    return sys._getframe(1).f_globals["__name__"].startswith("raypipe.")


def _device_tensor(frame):
    assert tuple(frame.__dlpack_device__()) == (2, 0)  # CUDA device 0
    is_deep = "16" in str(frame.format)
    return torch.empty(frame.shape, dtype=torch.uint16 if is_deep else torch.uint8, device="cuda:0")


class _Logger(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.__name__.partition(".")[0]
        tensors = [each for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each)]
        is_free = function.is_view or function.namespace == "prim" or "empty" in name
        if is_free or not any(each.is_cuda for each in tensors):
            return result
        if name in ("_to_copy", "copy_"):
            source, target = (args[0], result) if name == "_to_copy" else (args[1], args[0])
            if source.is_cuda != target.is_cuda:
                name = "download" if source.is_cuda else "upload"
        dtypes = frozenset(each.dtype for each in tensors)
        self._cuda.log.append(Operation(name, self._cuda.current_stream(), dtypes))
        return result
