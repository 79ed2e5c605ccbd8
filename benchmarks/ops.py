"""Each op family, forward and backward, on the NumPy path beside PyTorch eager."""

import sys

import numpy as np

import fluidnb as fl
from benchmarks.harness import duration, peer, print_table, side_by_side

MATRIX = {"x": [(32, 64), (1024, 1024)]}
PAIR = MATRIX | {"y": MATRIX["x"]}
ROW = [(64,), (1024,)]
IMAGES = {"x": [(8, 4, 12, 12), (32, 32, 32, 32)]}
CHANNELS = [(4,), (32,)]
HEADS = [(4, 2, 16, 16), (16, 8, 128, 64)]

# Our expression, PyTorch's, and each input's small and large shape. `i` indexes x's last axis,
# and `ids` its first.
CASES = {
    "broadcast arithmetic": ("x * y + z", "x * y + z", PAIR | {"z": ROW}),
    "divide": ("x / y", "x / y", PAIR),
    "maximum": ("maximum(x, y)", "maximum(x, y)", PAIR),
    "where": ("where(x > 0, x, y)", "where(x > 0, x, y)", PAIR),
    "clip": ("clip(x, -1, 1)", "clip(x, -1, 1)", MATRIX),
    "power": ("abs(x) ** 1.7", "abs(x) ** 1.7", MATRIX),
    "exp": ("exp(x)", "exp(x)", MATRIX),
    "tanh": ("tanh(x)", "tanh(x)", MATRIX),
    "sigmoid": ("sigmoid(x)", "sigmoid(x)", MATRIX),
    "relu": ("relu(x)", "relu(x)", MATRIX),
    "leaky_relu": ("leaky_relu(x)", "F.leaky_relu(x, 0.02)", MATRIX),
    "elu": ("elu(x)", "F.elu(x)", MATRIX),
    "softplus": ("softplus(x)", "F.softplus(x)", MATRIX),
    "silu": ("silu(x)", "F.silu(x)", MATRIX),
    "hard_swish": ("hard_swish(x)", "F.hardswish(x)", MATRIX),
    "gelu": ("gelu(x)", "F.gelu(x)", MATRIX),
    "sum": ("sum(x, 0)", "sum(x, 0)", MATRIX),
    "mean": ("mean(x, 1)", "mean(x, 1)", MATRIX),
    "max": ("max(x, 1)", "max(x, 1).values", MATRIX),
    "prod": ("prod(x, 1)", "prod(x, 1)", {"x": [(32, 8), (65536, 16)]}),
    "var": ("var(x, 1)", "var(x, 1, correction=0)", MATRIX),
    "norm": ("norm(x, axis=1)", "linalg.norm(x, axis=1)", MATRIX),
    "logsumexp": ("logsumexp(x, 1)", "logsumexp(x, 1)", MATRIX),
    "cumsum": ("cumsum(x, 1)", "cumsum(x, 1)", MATRIX),
    "sort": ("sort(x)", "sort(x, stable=True).values", {"x": [(32, 64), (256, 1024)]}),
    "matmul": ("x @ y", "x @ y", MATRIX | {"y": [(64, 64), (1024, 1024)]}),
    "einsum": (
        "einsum('bhqd,bhkd->bhqk', x, y)",
        "einsum('bhqd,bhkd->bhqk', x, y)",
        {"x": HEADS, "y": HEADS},
    ),
    "transpose, reshape": ("x.T.reshape(-1)", "x.T.reshape(-1)", MATRIX),
    "concatenate": ("concatenate([x, y], 1)", "cat([x, y], 1)", PAIR),
    "slice": ("x[1:, ::2] * 2", "x[1:, ::2] * 2", MATRIX),
    "pad": ("pad(x, 2)", "F.pad(x, (2, 2, 2, 2))", MATRIX),
    "gather columns": ("x[:, i]", "x[:, i]", MATRIX | {"i": ROW}),
    "embedding": (
        "embedding(x, ids)",
        "F.embedding(ids, x)",
        {"x": [(100, 16), (10000, 128)], "ids": [(8, 8), (100, 64)]},
    ),
    "softmax": ("softmax(x)", "softmax(x, -1)", MATRIX),
    "softmax_cross_entropy": (
        "softmax_cross_entropy(x, i)",
        "F.cross_entropy(x, i, reduction='none')",
        MATRIX | {"i": [(32,), (1024,)]},
    ),
    "sigmoid_cross_entropy": (
        "sigmoid_cross_entropy(x, y)",
        "F.binary_cross_entropy_with_logits(x, y, reduction='none')",
        PAIR,
    ),
    "dropout": ("dropout(x, 0.3)", "F.dropout(x, 0.3)", MATRIX),
    "layer_norm": (
        "layer_norm(x, y, z)",
        "F.layer_norm(x, y.shape, y, z)",
        MATRIX | {"y": ROW, "z": ROW},
    ),
    "batch_norm": (
        "batch_norm(x, y, z, zeros(y.shape), ones(y.shape))",
        "F.batch_norm(x, None, None, y, z, True)",
        IMAGES | {"y": CHANNELS, "z": CHANNELS},
    ),
    "attention": (
        "attention(x, y, z, causal=True)",
        "F.scaled_dot_product_attention(x, y, z, is_causal=True)",
        {"x": HEADS, "y": HEADS, "z": HEADS},
    ),
    "conv2d": (
        "conv2d(x, y, padding=1)",
        "F.conv2d(x, y, padding=1)",
        IMAGES | {"y": [(8, 4, 3, 3), (64, 32, 3, 3)]},
    ),
    "conv2d, stride 2": (
        "conv2d(x, y, stride=2)",
        "F.conv2d(x, y, stride=2)",
        IMAGES | {"y": [(8, 4, 3, 3), (64, 32, 3, 3)]},
    ),
    "conv2d, depthwise": (
        "conv2d(x, y, padding=1, groups=y.shape[0])",
        "F.conv2d(x, y, padding=1, groups=y.shape[0])",
        IMAGES | {"y": [(4, 1, 3, 3), (32, 1, 3, 3)]},
    ),
    "max_pool2d": ("max_pool2d(x, 2)", "F.max_pool2d(x, 2)", IMAGES),
    "avg_pool2d": ("avg_pool2d(x, 2)", "F.avg_pool2d(x, 2)", IMAGES),
}


def _inputs(shapes):
    random = np.random.default_rng(0)
    limits = {"i": shapes["x"][-1], "ids": shapes["x"][0]}
    return {
        name: random.integers(limits[name], size=shape)
        if name in limits
        else random.standard_normal(shape, "float32")
        for name, shape in shapes.items()
    }


def ours(expression, arrays, backend):
    """A function that gives the output and every float input's gradient, and its upstream."""
    with fl.Program() as program:
        inputs = {name: fl.data(name, a.shape, a.dtype) for name, a in arrays.items()}
        y = eval(expression, vars(fl.ops) | inputs)
        total = fl.sum(y * fl.data("dy", y.shape))  # never fetched, so never computed
    fetches = [y, *fl.gradients(total, [v for v in inputs.values() if v.is_float])]
    feed = arrays | {"dy": np.random.default_rng(1).standard_normal(y.shape, "float32")}
    executor = fl.Executor(backend=backend)
    return lambda: executor.run(program, feed, fetches), feed["dy"]


def theirs(torch, expression, arrays, dy):
    tensors = {n: torch.tensor(a, requires_grad=a.dtype.kind == "f") for n, a in arrays.items()}
    leaves, dy = [t for t in tensors.values() if t.requires_grad], torch.tensor(dy)
    code = compile(expression, "<case>", "eval")
    names = vars(torch) | {"F": torch.nn.functional} | tensors

    def run():
        y = eval(code, names)
        # A sum's gradient is a view of one row; ours is returned as a whole array.
        return [y, *(g.contiguous() for g in torch.autograd.grad(y, leaves, dy))]

    return run


BACKENDS = ("numpy", "compiled") if peer("llvmlite") else ("numpy",)
COLUMNS = [f"{size}: {what}" for size in ("Small", "Large") for what in ("PyTorch", *BACKENDS)]


def compared(mine, other):
    """PyTorch's time, then each back end's as a multiple of it; without PyTorch, just times."""
    if other is None:
        return "-", *map(duration, side_by_side(*mine))
    theirs, *times = side_by_side(other, *mine)
    return duration(theirs), *(f"{seconds / theirs:.2f}x" for seconds in times)


def settle_allocator():
    """Once it has freed a large block, glibc stops returning memory after each step, as in any
    long run. Until then, whichever side allocates next is timed with its page faults."""
    np.empty(30 << 20, "uint8")


def _rows(names):
    settle_allocator()
    torch = peer("torch")
    for name in names:
        expression, twin, shapes = CASES[name]
        row = [name]
        for size in (0, 1):
            arrays = _inputs({key: both[size] for key, both in shapes.items()})
            runs, (dy, *_) = zip(*(ours(expression, arrays, b) for b in BACKENDS), strict=True)
            row += compared(runs, torch and theirs(torch, twin, arrays, dy))
        yield row


def main(names=CASES):
    print_table("Ops, forward and backward, float32", ["Op", *COLUMNS], _rows(names))


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
