"""Activation functions. A rule that reads only `y` lets its op run in place."""

import math
from typing import Any

import numpy as np

from fluidnb import ops
from fluidnb.ops.shapes import require_choice, require_number
from fluidnb.registry import composite

activation = composite(promote="to_float")

_SLOPE = math.sqrt(2 / math.pi)  # of erf(x / sqrt(2)) at 0


def _inside(dy: Any, x: Any, low: float, high: float) -> Any:
    return ops.where((x > low) & (x < high), dy, 0)


@activation
def sigmoid(xp: Any, x: Any) -> Any:
    """1 / (1 + e ** -x)"""
    return 1 / (1 + xp.exp(-x))


@sigmoid.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * (y * (1 - y))


@activation
def relu(xp: Any, x: Any) -> Any:
    """max(x, 0); its gradient at 0 is 0"""
    return xp.clip(x, 0, None)


@relu.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return ops.where(y != 0, dy, 0)


@activation
def relu6(xp: Any, x: Any, threshold: float = 6.0) -> Any:
    """x, limited to the range from 0 to threshold"""
    require_number("threshold", threshold, 0)
    return xp.clip(x, 0, threshold)


@relu6.gradient
def _(dy: Any, y: Any, x: Any, threshold: float) -> Any:
    return _inside(dy, y, 0, threshold)


@activation
def brelu(xp: Any, x: Any, t_min: float = 0.0, t_max: float = 24.0) -> Any:
    """x, limited to the range from t_min to t_max"""
    require_number("t_min", t_min)
    require_number("t_max", t_max, t_min)
    return xp.clip(x, t_min, t_max)


@brelu.gradient
def _(dy: Any, y: Any, x: Any, t_min: float, t_max: float) -> Any:
    return _inside(dy, x, t_min, t_max)


@activation
def leaky_relu(xp: Any, x: Any, alpha: float = 0.02) -> Any:
    """x if x > 0, else alpha * x"""
    require_number("alpha", alpha)
    return xp.maximum(x, alpha * x) if 0 < alpha <= 1 else xp.where(x > 0, x, alpha * x)


@leaky_relu.gradient
def _(dy: Any, y: Any, x: Any, alpha: float) -> Any:
    if 0 < alpha <= 1:
        return dy * ops.clip((x > 0).astype(x.dtype), alpha, None)
    return ops.where(x > 0, dy, alpha * dy)


@activation
def thresholded_relu(xp: Any, x: Any, threshold: float = 1.0) -> Any:
    """x if x > threshold, else 0"""
    require_number("threshold", threshold)
    return xp.where(x <= threshold, 0, x)


@thresholded_relu.gradient
def _(dy: Any, y: Any, x: Any, threshold: float) -> Any:
    return ops.where(x > threshold, dy, 0)


@activation
def elu(xp: Any, x: Any, alpha: float = 1.0) -> Any:
    """x if x > 0, else alpha * (e ** x - 1)"""
    require_number("alpha", alpha)
    return xp.clip(x, 0, None) + alpha * xp.expm1(xp.clip(x, None, 0))


@elu.gradient
def _(dy: Any, y: Any, x: Any, alpha: float) -> Any:
    return dy * ops.where(x > 0, 1, alpha * ops.exp(ops.clip(x, None, 0)))


@activation
def selu(xp: Any, x: Any) -> Any:
    """elu, with the scale and alpha that keep the mean at 0 and the variance at 1"""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@activation
def prelu(xp: Any, x: Any, alpha: Any) -> Any:
    """x if x > 0, else alpha * x, where alpha is an array that can be learned"""
    return xp.where(x > 0, x, alpha * x)


@activation
def softplus(xp: Any, x: Any) -> Any:
    """log(1 + e ** x), without overflow"""
    return xp.clip(x, 0, None) + xp.log1p(xp.exp(-xp.abs(x)))


@softplus.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * sigmoid(x)


@activation
def soft_relu(xp: Any, x: Any, threshold: float = 40.0) -> Any:
    """softplus of x, after x is limited to the range from -threshold to threshold"""
    require_number("threshold", threshold, 0)
    return softplus(xp.clip(x, -threshold, threshold))


@soft_relu.gradient
def _(dy: Any, y: Any, x: Any, threshold: float) -> Any:
    # x was clipped where y equals the op's own value at a bound, so x itself is not needed.
    # The margin covers back ends that round that value differently.
    margin = 8 * float(np.finfo(y.dtype).eps)
    low, high = np.logaddexp(0, [-threshold, threshold]) * [1 + margin, 1 - margin]
    return _inside(dy * -ops.expm1(-y), y, low, high)


@activation
def logsigmoid(xp: Any, x: Any) -> Any:
    """log(sigmoid(x)), without underflow"""
    return -softplus(-x)


@logsigmoid.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * sigmoid(-x)


@activation
def hard_sigmoid(xp: Any, x: Any, slope: float = 0.2, offset: float = 0.5) -> Any:
    """slope * x + offset, limited to the range from 0 to 1"""
    require_number("slope", slope)
    require_number("offset", offset)
    return xp.clip(slope * x + offset, 0, 1)


@hard_sigmoid.gradient
def _(dy: Any, y: Any, x: Any, slope: float) -> Any:
    return _inside(slope * dy, y, 0, 1)


@activation
def softsign(xp: Any, x: Any) -> Any:
    """x / (1 + abs(x))"""
    return x / (1 + xp.abs(x))


@softsign.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy / (1 + abs(x)) ** 2


@activation
def stanh(xp: Any, x: Any, scale_a: float = 2 / 3, scale_b: float = 1.7159) -> Any:
    """scale_b * tanh(scale_a * x)"""
    require_number("scale_a", scale_a)
    require_number("scale_b", scale_b)
    return scale_b * xp.tanh(scale_a * x)


@stanh.gradient
def _(dy: Any, y: Any, x: Any, scale_a: float, scale_b: float) -> Any:
    return dy * (scale_a * scale_b * (1 - ops.tanh(scale_a * x) ** 2))


@activation
def tanh_shrink(xp: Any, x: Any) -> Any:
    """x - tanh(x)"""
    return x - xp.tanh(x)


@tanh_shrink.gradient
def _(dy: Any, y: Any, x: Any) -> Any:
    return dy * ops.tanh(x) ** 2


@activation
def softshrink(xp: Any, x: Any, lambd: float = 0.5) -> Any:
    """x moved towards 0 by lambd, stopping there"""
    require_number("lambd", lambd, 0)
    return x - xp.clip(x, -lambd, lambd)


@softshrink.gradient
def _(dy: Any, y: Any, x: Any, lambd: float) -> Any:
    return ops.where(abs(x) > lambd, dy, 0)


@activation
def hard_shrink(xp: Any, x: Any, threshold: float = 0.5) -> Any:
    """x if abs(x) > threshold, else 0"""
    require_number("threshold", threshold, 0)
    return xp.where(xp.abs(x) <= threshold, 0, x)


@hard_shrink.gradient
def _(dy: Any, y: Any, x: Any, threshold: float) -> Any:
    return ops.where(abs(x) > threshold, dy, 0)


@activation
def swish(xp: Any, x: Any, beta: float = 1.0) -> Any:
    """x * sigmoid(beta * x)"""
    require_number("beta", beta)
    return x * sigmoid(beta * x)


@swish.gradient
def _(dy: Any, y: Any, x: Any, beta: float = 1.0) -> Any:
    gate = sigmoid(beta * x)
    return dy * (gate + beta * y * (1 - gate))


@activation
def silu(xp: Any, x: Any) -> Any:
    """x * sigmoid(x)"""
    return swish(x)


silu.rule = swish.rule


@activation
def hard_swish(
    xp: Any, x: Any, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Any:
    """x * clip(x + offset, 0, threshold) / scale"""
    require_number("threshold", threshold, 0)
    require_number("scale", scale, 0, above=True)
    require_number("offset", offset)
    return x * relu6(x + offset, threshold) / scale


@hard_swish.gradient
def _(dy: Any, y: Any, x: Any, threshold: float, scale: float, offset: float) -> Any:
    gate = relu6(x + offset, threshold)
    slope = _inside(x, gate, 0, threshold) + gate
    return dy * slope / scale


@activation
def mish(xp: Any, x: Any) -> Any:
    """x * tanh(softplus(x))"""
    return x * xp.tanh(softplus(x))


@activation
def gelu(xp: Any, x: Any, approximate: bool | str = False) -> Any:
    """x times the normal distribution's share below x; `approximate` takes the tanh form"""
    return x * _normal_share(x, approximate)


@gelu.gradient
def _(dy: Any, y: Any, x: Any, approximate: bool | str) -> Any:
    share = _normal_share(x, approximate)
    if approximate in (True, "tanh"):
        density = share * (1 - share) * (x * x * (6 * 0.044715 * _SLOPE) + 2 * _SLOPE)
    else:
        density = ops.exp(x * x * -0.5) * (_SLOPE / 2)
    return dy * (share + x * density)


def _normal_share(x: Any, approximate: bool | str) -> Any:
    if not isinstance(approximate, bool):
        require_choice("approximate", approximate, "none", "tanh")
    if approximate in (True, "tanh"):
        return 0.5 * ops.tanh(x * (x * x * (0.044715 * _SLOPE) + _SLOPE)) + 0.5
    return 0.5 * ops.erf(x * math.sqrt(0.5)) + 0.5
