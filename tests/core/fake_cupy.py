"""A stand-in for CuPy that computes with NumPy but, like CuPy, refuses to mix with its arrays.

It shows that kernels keep to `xp` and that data moves only where it should. It shows nothing
about a real GPU. tests/cuda/stand_in.py adds raw kernels, streams and graphs to it.
"""

from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array reached a device function")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    return value._array if isinstance(value, DeviceArray) else value


def _wrap(value):
    if isinstance(value, tuple):
        return tuple(map(_wrap, value))
    return DeviceArray(value) if isinstance(value, np.ndarray | np.generic) else value


class _Function:
    def __init__(self, function):
        self._function = function

    def __call__(self, *args, **kwargs):
        options = {name: _unwrap(value) for name, value in kwargs.items()}
        return _wrap(self._function(*_unwrap(args), **options))

    def __getattr__(self, name):
        return _Function(getattr(self._function, name))


class DeviceArray:
    __array_ufunc__ = None
    device = SimpleNamespace(id=0)
    waits = 0  # how often the host has read device memory, which synchronises

    def __init__(self, array):
        self._array = np.asarray(array)

    def get(self):
        DeviceArray.waits += 1
        return self._array.copy()

    def item(self):
        return self.get().item()

    def set(self, array):
        assert type(array) is np.ndarray and (array.shape, array.dtype) == (self.shape, self.dtype)
        self._array[...] = array

    @property
    def data(self):
        return SimpleNamespace(ptr=self._array.ctypes.data)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __format__(self, specification):
        return format(self.get(), specification)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._array, name)
        return _Function(value) if callable(value) else _wrap(value)


def _operator(name):
    return lambda self, *args: _Function(getattr(self._array, name))(*args)


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BINARY += ("and", "or", "xor", "rshift", "lshift")
_OTHERS = ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne")
_OTHERS += ("getitem", "setitem", "len")
for _name in (*_OTHERS, *(side + name for name in _BINARY for side in ("", "r", "i"))):
    setattr(DeviceArray, f"__{_name}__", _operator(f"__{_name}__"))


class FakeCupy(ModuleType):
    ndarray = DeviceArray
    linalg = SimpleNamespace(**{n: _Function(getattr(np.linalg, n)) for n in np.linalg.__all__})

    def __init__(self, device_count=lambda: 1):
        super().__init__("cupy")
        self.uploads = 0
        runtime = SimpleNamespace(getDeviceCount=device_count)
        self.cuda = SimpleNamespace(Device=lambda number: nullcontext(), runtime=runtime)

    def asarray(self, value, *args, **kwargs):
        if isinstance(value, np.ndarray):
            self.uploads += 1
            value = DeviceArray(value.copy())
        return _Function(np.asarray)(value, *args, **kwargs)

    def from_dlpack(self, producer):
        return producer if isinstance(producer, DeviceArray) else producer.__dlpack__()

    def array(self, value, *args, **kwargs):
        return _Function(np.array)(self.asarray(value), *args, **kwargs)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(np, name)
        return _Function(value) if callable(value) and not isinstance(value, type) else value
