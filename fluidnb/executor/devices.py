"""Where arrays live: NumPy on the CPU, or CuPy on a CUDA device."""

import importlib
import re
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fluidnb.program import DeviceError, Variable
from fluidnb.program.types import to_host

_INSTALL = (
    "Install the CuPy build for your CUDA version, `pip install cupy-cuda12x` or `cupy-cuda13x` "
    '(the extras `cuda12` and `cuda13`), or use device="cpu".'
)


class Device(NamedTuple):
    xp: ModuleType
    number: int | None = None

    def active(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.number is None else self.xp.cuda.Device(self.number)

    def resident(self, variable: Variable) -> Any:
        """A parameter's array, which moves here and stays until it is read elsewhere."""
        array = variable.stored
        if self.number is None:
            array = array if type(array) is np.ndarray else to_host(array)
        elif not isinstance(array, self.xp.ndarray) or array.device.id != self.number:
            array = self.xp.asarray(to_host(array))
        variable.stored = array
        return array


CPU = Device(np)


def find_device(name: object) -> Device:
    if name == "cpu":
        return CPU
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", str(name))):
        raise DeviceError(f"There is no device {name!r}.", 'Use "cpu", "cuda" or "cuda:1".')
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as cause:
        raise DeviceError(
            f'device="{name}" needs CuPy, which failed to import: {cause}', _INSTALL
        ) from cause
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as cause:
        raise DeviceError(
            f"CuPy is installed but finds no usable GPU: {cause}",
            "Install an NVIDIA driver that supports this CuPy build (`nvidia-smi` should list "
            'the card), or use device="cpu".',
        ) from cause
    number = int(match[1] or 0)
    if number >= count:
        raise DeviceError(f'device="{name}" is not among the {count} GPU(s) here, counted from 0.')
    return Device(cupy, number)
