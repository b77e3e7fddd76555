"""A stand-in for an H100, on which the engine's CUDA-only branches run with no GPU and no arithmetic.

Device tensors are meta tensors, with shapes and strides but no data, that give their device as CUDA.
(FakeTensorMode does the same, but needs a CUDA build of torch.) Host tensors are real. `torch.cuda` and
Triton's launches are replaced, and `FakeCUDA.events` records what was asked of the device.
"""

import gc
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from weakref import WeakSet

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.jit import KernelInterface

import longreach_engine.execution.gpu_backend  # noqa: F401  (its kernels must see TRITON_INTERPRET)
from longreach_engine.startup import backend
from longreach_engine.system.process_groups import ProcessGroup

_MEMORY = 80 << 30
_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_PROPERTIES = {"device": torch.device("cuda", 0), "is_cuda": True}


def _is_on_gpu(value):
    return torch.is_tensor(value) and value.is_meta


def _cuda_to_meta(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return torch.device("meta") if is_cuda else value


def _zeros_on_host(value):
    return torch.zeros(value.shape, dtype=value.dtype) if _is_on_gpu(value) else value


def _uploads_python_data(name, args):
    """On a GPU these make a blocking copy. For a meta tensor they run no op at all."""
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        return any(isinstance(index, list | np.ndarray) for index in indices)
    return name == "new_tensor" or (name in ("tensor", "as_tensor") and not torch.is_tensor(args[0]))


class _RecordOps(TorchDispatchMode):
    """An op whose result's shape depends on data, such as `nonzero`, is a sync too, and raises in here."""

    def __init__(self, record):
        super().__init__()
        self._record = record

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_free = op.is_view or "empty" in op.__name__ or "view" in op.__name__
        if not is_free and any(map(_is_on_gpu, tree_leaves(result))):
            self._record("launch", op.overloadpacket.__name__)
            inputs = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf) and leaf.ndim]
            is_blocking = not (kwargs or {}).get("non_blocking") and args[-1] is not True
            if is_blocking and not all(map(_is_on_gpu, inputs)):
                self._record("sync", op.__name__)
        return result


class FakeCUDA(TorchFunctionMode):
    """An event is a "launch" of a kernel or a copy, a graph's "replay", or a "sync" with the host.

    A `copy_` between the host and the device is also a "transfer", named "pinned" or "pageable".
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.events, self.graphs, self._capturing = [], [], None
        self._pinned = WeakSet()  # of storages
        monkeypatch.delenv("TRITON_INTERPRET")
        monkeypatch.setattr(backend, "choose_device", lambda config: "cuda")
        monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: self._launcher(kernel))
        monkeypatch.setattr(
            torch.distributed, "all_reduce", lambda *_, **__: self.record("launch", "all_reduce")
        )
        monkeypatch.setattr(ProcessGroup, "send_recv", lambda *_: lambda: None)
        monkeypatch.setattr(gc, "collect", lambda: 0)  # it is slow, and there is no memory to free
        for name, value in self._torch_cuda().items():
            monkeypatch.setattr(torch.cuda, name, value)

    def record(self, kind, name):
        (self._capturing.events if self._capturing else self.events).append((kind, name))

    def take_events(self):
        """The names of the events since the last call, by kind, outside captures."""
        by_kind = defaultdict(list)
        for kind, name in self.events:
            by_kind[kind].append(name)
        self.events.clear()
        return by_kind

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name == "__get__":
            is_faked = function.__self__.__name__ in _PROPERTIES and _is_on_gpu(args[0])
            return _PROPERTIES[function.__self__.__name__] if is_faked else function(*args)
        if function is torch.device:
            return function(*args, **kwargs or {})
        if name == "equal" and _is_on_gpu(args[0]):
            self.record("sync", name)
            return False  # two tables of zeros would take seconds to compare
        args, kwargs = tree_map(_cuda_to_meta, (args, dict(kwargs or {})))
        if kwargs.pop("pin_memory", False):
            tensor = function(*args, **kwargs)
            self._pinned.add(tensor.untyped_storage())
            return tensor
        if name == "copy_" and _is_on_gpu(args[0]) != _is_on_gpu(args[1]):
            self.record("transfer", "pinned" if self._is_pinned(args[_is_on_gpu(args[0])]) else "pageable")
        leaves = tree_leaves((args, kwargs))
        to_host = name == "to" and any(str(each) == "cpu" for each in leaves if not torch.is_tensor(each))
        into_host = name == "copy_" and not _is_on_gpu(args[0])
        if (name in _READS or to_host or into_host) and any(map(_is_on_gpu, leaves)):
            self.record("launch" if kwargs.get("non_blocking") else "sync", name)
            return function(*map(_zeros_on_host, args), **kwargs)
        with _RecordOps(self.record):
            result = function(*args, **kwargs)
        if _uploads_python_data(name, args) and any(map(_is_on_gpu, [*leaves, result])):
            self.record("sync", name)
        return result

    def _is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - each.data_ptr() < each.nbytes() for each in self._pinned)

    def _launcher(self, kernel):
        def launch(*arguments, **options):
            tensors = [leaf for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf)]
            assert all(map(_is_on_gpu, tensors)), f"{kernel} was given a host tensor"
            self.record("launch", kernel.fn.__name__)

        return launch

    def _torch_cuda(self):
        cuda = self

        class Event:
            def __init__(self, *arguments, **options): ...

            def record(self, stream=None): ...

            def synchronize(self):
                cuda.record("sync", "synchronize")

        class Stream(Event):
            def record_event(self):
                return Event()

            def wait_stream(self, other): ...

            def wait_event(self, event): ...

        class Graph:
            def __init__(self):
                self.events = []

            def replay(self):
                cuda.record("replay", self)

        @contextmanager
        def capture(graph, **options):
            self._capturing = graph
            self.graphs.append(graph)
            try:
                yield
            finally:
                self._capturing = None

        return {
            "Event": Event,
            "Stream": Stream,
            "CUDAGraph": Graph,
            "graph": capture,
            "graph_pool_handle": lambda: (0, 1),
            "stream": lambda stream: nullcontext(),
            "current_stream": Stream,
            "synchronize": Event().synchronize,
            "is_initialized": lambda: True,
            "empty_cache": lambda: None,
            "memory_reserved": lambda: 0,
            "mem_get_info": lambda: (_MEMORY, _MEMORY),
            "get_device_capability": lambda device=None: (9, 0),
            "get_device_properties": lambda device: SimpleNamespace(
                multi_processor_count=132, major=9, minor=0
            ),
        }
