"""Programs that reach each way of arranging kernels, which the small op table does not."""

import numpy as np

import fluidnb as fl
from tests.core.agreement import normal, with_gradients
from tests.cuda.support import Job


def recurrent(name, layer, hidden, padded=True, **options):
    with fl.Program() as program:
        x, lengths = fl.data("x", ("time", "batch", 5)), fl.data("lengths", ("batch",), "int64")
        y = layer(x, hidden, lengths=lengths if padded else None, **options)[0]
        loss = fl.mean(y * y)
    feeds = [
        {"x": normal(time, len(lengths), 5), "lengths": lengths}
        for time, lengths in ((4, [3, 1, 2]), (2, [2, 0, 1, 2, 2]))
    ]
    return Job(name, program, with_gradients(loss), feeds)


def cell(name, after, hidden=40):
    with fl.Program(seed=2**63 + 5) as program:
        x, u = fl.data("x", ("time", "batch", hidden)), fl.parameter("u", (hidden, hidden))
        y, _ = fl.recurrent(lambda x_t, h: (after(x_t + h @ u),) * 2, x, x[0], reverse=True)
        loss = fl.mean(y * y)
    feeds = [{"x": normal(*sizes, hidden)} for sizes in ((3, 4), (5, 2))]
    return Job(name, program, [y, *with_gradients(loss)], feeds)


def _nested(z):
    return fl.recurrent(lambda t, h: (fl.tanh(h + t),) * 2, fl.stack([z, -z * z]), z)[1]


def plain(name, build, *shapes, dtype="float32"):
    """`build` takes one input for each axis list. Each further shape is another feed."""
    names, *sizes = shapes
    with fl.Program() as program:
        inputs = [fl.data(f"x{i}", tuple(axes), dtype) for i, axes in enumerate(names.split())]
        fetches = build(*inputs)
    feeds = [
        {x: normal(*(each[a] for a in x.shape), dtype=dtype) for x in inputs} for each in sizes
    ]
    return Job(name, program, fetches, feeds)


def _reductions(x):
    sums = [f(x, axis) for f in (fl.sum, fl.max, fl.argmin, fl.any) for axis in (None, 0, 1)]
    return [*sums, fl.sum(x > 0, 0)]


def _products(a, b, c, d):
    return [a @ b, c.T @ b, a @ d.T, a[::-1] @ b[:, ::2], a[None] @ fl.stack([b, d.T])]


def embedding():
    with fl.Program() as program:
        ids, table = fl.data("ids", ("n",), "int64"), fl.parameter("table", (7, 33))
        loss = fl.sum(fl.tanh(table[ids]))
        counts = fl.segment_sum(fl.cast(ids, "float64"), ids % 7, 7)
    feeds = [{"ids": np.arange(n) * 5 % 14 - 7} for n in (300, 3)]
    return Job("repeated indices", program, [counts, *with_gradients(loss)], feeds)


def special_values(dtype):
    values = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -2.5, 1e-30, 90, -90], dtype)
    with fl.Program() as program:
        x, y = fl.data("x", (12, 1), dtype), fl.data("y", (12,), dtype)
        unary = "exp expm1 log log1p sqrt tanh sigmoid sign abs rint softplus relu isnan"
        fetches = [getattr(fl, name)(x) for name in unary.split()]
        fetches += [fl.maximum(x, y), fl.minimum(x, y), x / y, fl.clip(x, y, 1), x <= y]
        fetches += [fl.max(x * y, 0), fl.argmax(x + y, 1), fl.softmax(x + y), x + np.nan]
    return Job(f"NaN and Inf in {dtype}", program, fetches, [{"x": values[:, None], "y": values}])


def integers():
    with fl.Program() as program:
        a, b = fl.data("a", (9, 1), "int64"), fl.data("b", (9,), "int32")
        fetches = [a // b, a % b, abs(b) * -3, ~a ^ b, a + (-(2**63) + 9), fl.min(b)]
    values = np.arange(9) - 4
    return Job("integers", program, fetches, [{"a": values[:, None] * 3 + 1, "b": values}])


def sizes(letters, *rows):
    return [dict(zip(letters, row, strict=True)) for row in rows]


def jobs():
    wide, tall = sizes("mn", (3, 20_001), (70, 5)), sizes("mn", (9001, 35), (2, 300))
    return [
        recurrent("LSTM", fl.layers.lstm, 24, padded=False, bidirectional=True),
        recurrent("padded", fl.layers.rnn, 24, bidirectional=True),
        recurrent("wide GRU", fl.layers.gru, 310),
        cell("layer norm", lambda z: fl.tanh(fl.standardize(z))),
        cell("dropout", lambda z: fl.dropout(fl.tanh(z), 0.3)),
        cell("wide dropout", lambda z: fl.dropout(fl.tanh(z), 0.3), 520),
        cell("mixed rows", lambda z: fl.tanh(z - fl.mean(z, 0))),
        cell("nested", _nested),
        plain("wide sums", _reductions, "mn", *wide),
        plain("tall sums", _reductions, "mn", *tall, dtype="float64"),
        plain("softmax", lambda x: [fl.softmax(x)], "mn", *sizes("mn", (61, 10), (3, 700))),
        plain(
            "long chain", lambda x, y: [fl.tanh(x) * y], "mn n", *sizes("mn", (523, 503), (1, 3))
        ),
        plain("deep", _products, "mk kn km nk", *sizes("mkn", (19, 700, 35), (40, 3, 2))),
        plain("tiles", _products, "mk kn km nk", *sizes("mkn", (770, 18, 705), (65, 17, 129))),
        embedding(),
        *map(special_values, ("float32", "float64")),
        integers(),
    ]
