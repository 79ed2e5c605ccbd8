"""Linear systems, inverses and determinants. This module is `fl.linalg`, after NumPy's.

Each op takes a square matrix, or a stack of them on the last two axes.
"""

from typing import Any

from fluidnb import ops
from fluidnb.ops.products import matmul as matmul
from fluidnb.ops.products import outer as outer
from fluidnb.ops.products import tensordot as tensordot
from fluidnb.ops.publishing import public_in
from fluidnb.ops.reductions import norm as norm
from fluidnb.ops.shapes import broadcast
from fluidnb.program import Shape, ShapeError, Variable
from fluidnb.program.dims import show_shape
from fluidnb.registry import composite, primitive


def __dir__() -> list[str]:
    return [*public_in(globals())]


def _square(a: Variable) -> Shape:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or a.dtype == "float16":
        raise ShapeError(
            f"This op takes square matrices of float32 or float64, but got {a.type}.",
            "The matrices are on the last two axes.",
        )
    return a.shape


@primitive(_square, promote="to_float")
def inv(xp: Any, a: Any) -> Any:
    """The inverse of a square matrix, or of each in a stack"""
    return xp.linalg.inv(a)


@inv.gradient
def _(dy: Any, y: Any, a: Any) -> Any:
    return -(y.mT @ dy @ y.mT)


def _solution(a: Variable, b: Variable) -> Shape:
    if _square(a)[-1:] != (b.shape if b.ndim == 1 else b.shape[-2:-1]):
        raise ShapeError(
            f"solve takes (n, n) and then (n,) or (n, k), but got {show_shape(a.shape)} and "
            f"{show_shape(b.shape)}.",
            "For a stack of vectors, write `solve(a, b[..., None])[..., 0]`.",
        )
    return (*broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])


@primitive(_solution, promote="to_float")
def solve(xp: Any, a: Any, b: Any) -> Any:
    """The x for which a @ x equals b, where b is one vector or a matrix"""
    return xp.linalg.solve(a, b)


@solve.gradient
def _(dy: Any, y: Any, a: Any, b: Any) -> Any:
    if b.ndim > 1:
        db = solve(a.mT, dy)
        return -(db @ y.mT), db
    db = solve(a.mT, dy[..., None])
    return -(db * y[..., None, :]), ops.unbroadcast(db[..., 0], b.shape)


@primitive(lambda a: _square(a)[:-2], promote="to_float")
def det(xp: Any, a: Any) -> Any:
    """The determinant of a square matrix, or of each in a stack"""
    return xp.linalg.det(a)


@det.gradient
def _(dy: Any, y: Any, a: Any) -> Any:
    return dy[..., None, None] * _cofactors(a)


@primitive(_square, promote="to_float")
def _cofactors(xp: Any, a: Any) -> Any:
    """det(a) * inv(a).mT, by a route that a singular matrix can take too"""
    finite = xp.isfinite(a).all((-2, -1), keepdims=True)  # LAPACK refuses the others
    u, s, vt = xp.linalg.svd(xp.where(finite, a, 0))
    others = xp.where(xp.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    scales = xp.sign(xp.linalg.det(u @ vt))[..., None] * others
    return xp.where(finite, u * scales[..., None, :] @ vt, xp.nan)


@_cofactors.gradient
def _(dy: Any, y: Any, a: Any) -> Any:
    inverse = inv(a).mT
    return (dy * y).sum((-2, -1), keepdims=True) * inverse - y @ dy.mT @ inverse


@primitive(lambda a: (2, *_square(a)[:-2]), promote="to_float", differentiable=False)
def _signed_log_det(xp: Any, a: Any) -> Any:
    """slogdet's two results in one array, since a primitive has one output"""
    return xp.stack(xp.linalg.slogdet(a))


@composite(promote="to_float", multiple=True)
def slogdet(xp: Any, a: Any) -> Any:
    """The determinant's sign and the logarithm of its size, which does not overflow"""
    return [*_signed_log_det(a)]


@slogdet.gradient
def _(dy: Any, y: Any, a: Any) -> Any:
    return dy[1][..., None, None] * inv(a).mT


@primitive(_square, promote="to_float")
def cholesky(xp: Any, a: Any) -> Any:
    """The lower triangle L with L @ L.mT equal to a, which is symmetric and positive definite"""
    return xp.linalg.cholesky(a)


@cholesky.gradient
def _(dy: Any, y: Any, a: Any) -> Any:
    # The kernel reads only a's lower triangle, so the rest has no gradient.
    whole = solve(y.mT, solve(y.mT, _lower_half(y.mT @ ops.tril(dy))).mT)
    return _lower_half(whole + whole.mT)


def _lower_half(a: Any) -> Any:
    """The lower triangle, with half of the diagonal."""
    return 0.5 * (ops.tril(a) + ops.tril(a, -1))
