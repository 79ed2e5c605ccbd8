"""Generated kernels behind the hand-written sources, compiled by NVRTC through CuPy."""

import functools
import re
from types import ModuleType
from typing import Any

from fluidnb import assets
from fluidnb.program import DeviceError

_HEADERS = ("elementwise.cuh", "indexing.cuh", "reduce.cuh", "product.cuh")
# Without contraction, a * b + c rounds as it does on the CPU. Products ask for it by name.
OPTIONS = ("--std=c++17", "--fmad=false")


@functools.cache
def _headers() -> str:
    return "\n".join((assets.folder("kernels") / name).read_text("utf-8") for name in _HEADERS)


@functools.cache
def elementwise_types() -> frozenset[str]:
    return frozenset(["cast", *re.findall(r"\bop_(\w+)", _headers())])


class Module:
    """All of a plan's kernels. They are compiled together, when the first is asked for."""

    def __init__(self, cupy: ModuleType) -> None:
        self.cupy, self.sources = cupy, dict[str, str]()
        self._compiled: dict[bool, Any] = {}

    def source(self, wide: bool) -> str:
        """With `wide`, indices have 64 bits. They are slower to divide, and seldom needed."""
        index = f"typedef {'long long' if wide else 'int'} Index;\n"
        return "\n".join([index, _headers(), *self.sources.values()])

    def function(self, name: str, wide: bool) -> Any:
        if wide not in self._compiled:
            self._compiled[wide] = self.cupy.RawModule(code=self.source(wide), options=OPTIONS)
        try:
            return self._compiled[wide].get_function(name)
        except MemoryError:
            raise
        except Exception as cause:
            raise DeviceError(
                f"CuPy could not compile or load the fused kernels: {cause}",
                "Check that NVRTC is installed and no newer than the driver, with "
                '`cupy.show_config()`. backend="numpy" runs one CuPy call for each op instead.',
            ) from cause
