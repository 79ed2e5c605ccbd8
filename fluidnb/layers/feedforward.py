"""Layers that keep no state from one time step to the next."""

from typing import Any

from fluidnb import ops
from fluidnb.layers.initializers import glorot_uniform, normal, ones, zeros
from fluidnb.layers.scoping import Activation, activated, layer, weights, width
from fluidnb.ops.convolution import pair
from fluidnb.ops.functions import function
from fluidnb.ops.shapes import axes_of, axis_of, require_count, require_flag, require_rank
from fluidnb.program import ShapeError, Variable
from fluidnb.program.declare import Initializer, parameter, state

_SMALL = normal(0.1)


@function
def fc(
    x: Any,
    size: int,
    act: Activation = None,
    *,
    bias: bool = True,
    initializer: Initializer = glorot_uniform,
    name: str | None = None,
) -> Variable:
    """A fully connected layer on the last axis, to `size` features: `act(x @ weight + bias)`."""
    with layer("fc", name, x) as x:
        y = x @ weights("weight", (width(x, "fc"), require_count("size", size)), x, initializer)
        if require_flag("bias", bias):
            y = y + weights("bias", (size,), x, zeros)
        return activated(y, act)


@function
def embedding(
    ids: Any,
    rows: int,
    size: int,
    *,
    dtype: Any = None,
    initializer: Initializer = _SMALL,
    name: str | None = None,
) -> Variable:
    """The row of a (rows, size) `table` for each of the integer ids."""
    with layer("embedding", name, ids) as ids:
        shape = require_count("rows", rows), require_count("size", size)
        dtype = ids.program.default_float if dtype is None else dtype
        table = parameter("table", shape, dtype, initializer=initializer)
        return ops.embedding(table, ids)


@function
def conv2d(
    x: Any,
    filters: int,
    size: Any,
    act: Activation = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    bias: bool = True,
    initializer: Initializer = glorot_uniform,
    name: str | None = None,
) -> Variable:
    """`filters` learned filters of `size` over (batch, channels, height, width) images."""
    with layer("conv2d", name, x) as x:
        require_rank(x, "An image", "batch", "channels", "height", "width")
        channels = width(x, "conv2d", 1) // require_count("groups", groups)
        shape = (require_count("filters", filters), channels, *pair("size", size))
        weight = weights("weight", shape, x, initializer)
        offsets = weights("bias", (filters,), x, zeros) if require_flag("bias", bias) else None
        return activated(ops.conv2d(x, weight, offsets, stride, padding, dilation, groups), act)


@function
def batch_norm(
    x: Any,
    act: Activation = None,
    *,
    axis: int = 1,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Variable:
    """Batch normalisation of the channels on `axis`, with a running `mean` and `variance`.

    `momentum` is the share of the running statistics that each update keeps: 0.9 is PyTorch's 0.1.
    """
    with layer("batch_norm", name, x) as x:
        shape = (width(x, "batch_norm", axis_of(axis, x.ndim)),)
        scale, bias = weights("scale", shape, x, ones), weights("bias", shape, x, zeros)
        running = state("mean", 0, shape, scale.dtype), state("variance", 1, shape, scale.dtype)
        return activated(ops.batch_norm(x, scale, bias, *running, axis, momentum, epsilon), act)


@function
def layer_norm(
    x: Any, *, axis: Any = -1, epsilon: float = 1e-5, name: str | None = None
) -> Variable:
    """Each example standardised over `axis`, with a `scale` and a `bias` for each element."""
    with layer("layer_norm", name, x) as x:
        axes = axes_of(axis, x.ndim)
        spanned = range(min(axes, default=x.ndim), x.ndim)
        shape = [width(x, "layer_norm", i) if i in axes else 1 for i in spanned]
        scale, bias = weights("scale", shape, x, ones), weights("bias", shape, x, zeros)
        return ops.layer_norm(x, scale, bias, axis, epsilon)


@function
def multi_head_attention(
    x: Any,
    heads: int,
    *,
    memory: Any = None,
    mask: Any = None,
    causal: bool = False,
    name: str | None = None,
) -> Variable:
    """Attention with several heads from x, (batch, time, width), to `memory`, or to x itself.

    `mask` is true where a query may attend to a key. It broadcasts to (batch, queries, keys), so a
    (batch, keys) mask of real tokens is passed as `mask[:, None]`. `causal` hides later keys.
    """
    with layer("attention", name, x, memory, mask) as x:
        memory = x if memory is None else ops.constant(memory)
        for sequence in (x, memory):
            require_rank(sequence, "What attention reads", "batch", "time", "width")
        size = width(x, "multi_head_attention")
        if size % require_count("heads", heads):
            raise ShapeError(
                f"A width of {size} does not divide into {heads} heads.",
                "Choose a number of heads that divides the width.",
                offenders=[x],
            )

        def by_head(sequence: Variable, name: str) -> Variable:
            shape = (*sequence.shape[:2], heads, size // heads)
            return fc(sequence, size, name=name).reshape(shape).swapaxes(1, 2)

        if mask is not None and (mask := ops.constant(mask)).ndim > 2:
            require_rank(mask, "The mask", "batch", "queries", "keys")
            mask = mask[:, None]
        parts = by_head(x, "query"), by_head(memory, "key"), by_head(memory, "value")
        mixed = ops.attention(*parts, mask, causal=causal)
        return fc(mixed.swapaxes(1, 2).reshape(x.shape), size, name="output")
