"""The way from a variable's operators and a program's methods to the later layers.

`fluidnb/__init__.py` fills these in, so that this layer imports nothing above it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

ops: ModuleType
append_backward: Callable[..., Any]
views: Callable[[], ModuleType]  # a function, because drawing libraries load on first use
