"""Runs the CUDA path without a GPU, on torch's fake tensors and over the stand-in driver.

Fake tensors have shapes, types and devices, and no values. They catch a CPU tensor among CUDA ones,
and let a test count transfers and see which stream each operation was queued on.
"""

import ctypes
import sys
import threading
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raypipe.decode.nvdec import session, streams


class Operation(NamedTuple):
    name: str
    """A kernel's, or "upload", "download", "record_event", "wait_event" or "record_stream".

    A copy that waits for its stream, or that comes from unpinned memory, is a "blocking upload".
    """
    stream: object
    dtypes: frozenset = frozenset()


class _ModeForThreads(FakeTensorMode):
    """torch keeps these two attributes on the mode, though each describes one thread's calls."""

    def __init__(self):
        self._local = threading.local()
        super().__init__(allow_non_fake_inputs=True)

    @property
    def in_kernel_invocation(self):
        return getattr(self._local, "in_kernel", False)

    @in_kernel_invocation.setter
    def in_kernel_invocation(self, value):
        self._local.in_kernel = value

    @property
    def enter_stack(self):
        return vars(self._local).setdefault("stack", [])

    @enter_stack.setter
    def enter_stack(self, value):
        self._local.stack = value


class FakeCuda:
    """Stands for `torch.cuda`, with a current device and stream for each thread as in CUDA."""

    def __init__(self, standin, monkeypatch):
        self.log, self._driver = [], standin.cuda
        self._local, self._mode = threading.local(), _ModeForThreads()
        self.pinned, self._monkeypatch = [], monkeypatch
        self.default_stream = self.Stream()
        cuda = self

        class Torch:
            def __getattr__(self, name):
                return cuda if name == "cuda" else getattr(torch, name)

        monkeypatch.setattr(streams, "torch", Torch())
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

    def device(self, device):
        return nullcontext()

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

    def activate_new_threads(self):
        """Do as `active` does on each thread that is started from now on."""
        run = threading.Thread.run

        def run_active(thread):
            with self.active():
                run(thread)

        self._monkeypatch.setattr(threading.Thread, "run", run_active)
        # `torch.tensor` pins outside the dispatcher, where the logger would not see it.
        tensor = torch.tensor

        def maybe_pinned(*arguments, pin_memory=False, **options):
            with unset_fake_temporarily():
                made = tensor(*arguments, **options)
            self.pinned += [made] * pin_memory
            return made

        self._monkeypatch.setattr(torch, "tensor", maybe_pinned)

    def is_pinned(self, tensor):
        return any(each.data_ptr() == tensor.data_ptr() for each in self.pinned)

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
        kwargs = dict(kwargs or {})
        given = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        is_for_gpu = torch.device(kwargs.get("device") or "cpu").type == "cuda"
        if not (is_for_gpu or any(isinstance(each, FakeTensor) for each in given)):
            # Work on the host is real, so that numpy can see its tensors.
            is_pinned = kwargs.pop("pin_memory", False)
            with unset_fake_temporarily():
                result = function(*args, **kwargs)
            self._cuda.pinned += [result] if is_pinned else []
            return result
        result = function(*args, **kwargs)
        name = function.__name__.partition(".")[0]
        tensors = [each for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each)]
        is_free = function.is_view or function.namespace == "prim" or "empty" in name
        if is_free or not any(each.is_cuda for each in tensors):
            return result
        if name in ("_to_copy", "copy_"):
            source, target = (args[0], result) if name == "_to_copy" else (args[1], args[0])
            if source.is_cuda != target.is_cuda:
                name = "download" if source.is_cuda else "upload"
                is_async = kwargs.get("non_blocking") or args[2:] == (True,)
                if name == "upload" and not (is_async and self._cuda.is_pinned(source)):
                    name = "blocking upload"
        dtypes = frozenset(each.dtype for each in tensors)
        self._cuda.log.append(Operation(name, self._cuda.current_stream(), dtypes))
        return result
