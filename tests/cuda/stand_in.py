"""CuPy's raw kernels, streams and graphs without a GPU: the same source, built by g++.

It refuses what CUDA or CuPy would refuse, fills new memory with NaN, and notices a write just
outside an array. It says nothing about speed, or about threads that really run at once.
"""

import ctypes
import functools
import itertools
import math
import re
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.core.fake_cupy import DeviceArray, FakeCupy

_HOST, _KERNEL = Path(__file__).parent / "host", 'extern "C" __global__'
_MARGIN = 256  # bytes
_numbers = itertools.count()


def split(source):
    """What all kernels share, and each kernel's own text by its name."""
    shared, *kernels = source.split(_KERNEL)
    return shared, {re.search(r"(\w+)\(long", k)[1]: _KERNEL + k.rstrip() + "\n" for k in kernels}


def _build(source, *options):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/library{next(_numbers)}.so"
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-o", path, *options]
        done = subprocess.run(
            [*command, "-xc++", "-"], input=source, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr[:3000]
        return ctypes.PyDLL(path, ctypes.RTLD_GLOBAL if "-O2" in options else ctypes.RTLD_LOCAL)


@functools.cache
def _launcher():
    launch = _build((_HOST / "threads.cpp").read_text(), "-O2", "-U_FORTIFY_SOURCE").launch
    launch.restype = ctypes.c_bool
    return launch


_built = {}  # by (shared text, kernel's name)


def build(sources):
    """Build many modules' kernels in one go, which is much quicker than one module at a time."""
    _launcher()
    wanted = {}
    for shared, kernels in map(split, sources):
        new = {name: text for name, text in kernels.items() if (shared, name) not in _built}
        wanted.setdefault(shared, {}).update(new)
    for shared, kernels in wanted.items():
        if kernels:
            options = "-fwrapv", "-ffp-contract=off", "-Wl,-Bsymbolic", "-fno-gnu-unique"
            text = shared + "".join(kernels.values())
            library = _build(text, *options, "-fno-exceptions", "-include", _HOST / "device.h")
            _built.update({(shared, name): library[name] for name in kernels})


class _Module:
    def __init__(self, cupy, *, code, options):
        assert type(code) is str and type(options) is tuple
        self._cupy, self._code, (self._shared, self._kernels) = cupy, code, split(code)

    def get_function(self, name):
        self._cupy.refuse_in_capture("loading a module")
        if (self._shared, name) not in _built:
            build([self._code])
        bound, parameters = re.search(r"\((\d+)\) \w+\((.*)\)", self._kernels[name]).groups()
        function = _built[self._shared, name]
        return functools.partial(self._call, function, int(bound), parameters.split(", "))

    def _call(self, function, bound, parameters, grid, block, args):
        assert type(grid) is type(block) is type(args) is tuple
        (blocks,), (threads,) = grid, block
        assert type(blocks) is int and 0 < blocks < 2**31 and 0 < threads <= bound <= 1024
        # CuPy passes each argument by its own type, unchecked against the kernel's.
        assert [*map(type, args)] == [DeviceArray if "*" in p else np.int64 for p in parameters]
        words = (ctypes.c_longlong * 6)(
            *[a.data.ptr if type(a) is DeviceArray else a for a in args]
        )
        self._cupy.launches += 1

        def run():
            self._cupy.backward ^= True
            finished = _launcher()(function, words, blocks, threads, self._cupy.backward)
            assert finished, "some threads never reach a barrier"

        captured = self._cupy.cuda.get_current_stream().captured
        run() if captured is None else captured.append(run)


class _Stream:
    def __init__(self, cupy, non_blocking=False, ptr=None):
        self._cupy, self.captured = cupy, None
        self.ptr = 1000 + next(_numbers) if ptr is None else ptr

    def __enter__(self):
        self._outer, self._cupy.local.stream = self._cupy.cuda.get_current_stream(), self
        return self

    def __exit__(self, *error):
        self._cupy.local.stream = self._outer

    def record(self):
        self._cupy.events.append(SimpleNamespace(done=False))
        return self._cupy.events[-1]

    def begin_capture(self):
        assert self.ptr != 0 and self.captured is None
        self.captured = []

    def end_capture(self):
        nodes, self.captured = self.captured, None

        def launch():
            self._cupy.refuse_in_capture("launching a graph")
            self._cupy.replays += 1
            for run in nodes:
                run()

        return SimpleNamespace(launch=launch)


class _Device:
    def __init__(self, number=0):
        pass

    __enter__ = synchronize = lambda self: None

    def __exit__(self, *error):
        pass


class OutOfMemoryError(MemoryError):
    pass


class HostCupy(FakeCupy):
    def __init__(self):
        super().__init__()
        self.local, null = threading.local(), _Stream(self, ptr=0)
        self.launches, self.replays, self.events = 0, 0, []
        self.backward, self.allocations_left, self.margins = False, math.inf, []
        self.RawModule = functools.partial(_Module, self)
        self.cuda.Stream, self.cuda.Device = functools.partial(_Stream, self), _Device
        self.cuda.get_current_stream = lambda: getattr(self.local, "stream", null)

    def refuse_in_capture(self, what):
        assert self.cuda.get_current_stream().captured is None, f"{what} during stream capture"

    def _allocate(self):
        self.refuse_in_capture("allocating")
        self.allocations_left -= 1
        if self.allocations_left < 0:
            raise OutOfMemoryError("Out of memory allocating 512 bytes")

    def asarray(self, value, *args, **kwargs):
        if not isinstance(value, DeviceArray):
            self._allocate()
        return super().asarray(value, *args, **kwargs)

    def empty(self, shape, dtype):
        self._allocate()
        length = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = np.full(length + 2 * _MARGIN, 0xFF, np.uint8)
        self.margins += [memory[:_MARGIN], memory[-_MARGIN:]]
        return DeviceArray(memory[_MARGIN:-_MARGIN].view(dtype).reshape(shape))

    def check_margins(self):
        assert all(margin.min() == 0xFF for margin in self.margins), "a write outside an array"
        self.margins.clear()

    def __getattr__(self, name):
        if not name.startswith("_"):
            self.refuse_in_capture(f"cupy.{name}")  # cuBLAS among them
        return super().__getattr__(name)
