"""The graph itself: plain records for programs, blocks, ops and variables."""

from fluidnb.program.block import Attrs, Block, Body, Operator
from fluidnb.program.dims import Dim, Shape, Size
from fluidnb.program.errors import (
    DeviceError,
    Error,
    FeedError,
    FileError,
    GradientError,
    RunError,
    ShapeError,
)
from fluidnb.program.journal import atomic
from fluidnb.program.passes import BackwardPass
from fluidnb.program.program import Program, Scratch
from fluidnb.program.source import Source
from fluidnb.program.types import Array, DType, Type
from fluidnb.program.variable import Variable

__all__ = [
    "Array",
    "Attrs",
    "BackwardPass",
    "Block",
    "Body",
    "DType",
    "DeviceError",
    "Dim",
    "Error",
    "FeedError",
    "FileError",
    "GradientError",
    "Operator",
    "Program",
    "RunError",
    "Scratch",
    "Shape",
    "ShapeError",
    "Size",
    "Source",
    "Type",
    "Variable",
    "atomic",
]
