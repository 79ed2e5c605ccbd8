"""Models of different shapes to draw. Each returns (loss, feed)."""

import numpy as np

import fluidnb as fl
from fluidnb import layers

HOSTILE = [
    "enc:0",
    "<fn> <step>",
    "w@GRAD",
    'say "hi" x',
    "tail\\",
    "权重 * θ",
    "a&amp;b",
    "</script><img src=x onerror=boom()>",
]


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def mlp():
    with fl.Program():
        x = fl.data("x", ("batch", 8))
        label = fl.data("label", ("batch",), dtype="int64")
        w, b = fl.parameter("w", (8, 16)), fl.parameter("b", (16,))
        v = fl.parameter("v", (16, 3))
        z = x @ w + b
        hidden = fl.tanh(z)
        logits = (hidden * hidden) @ v
        loss = fl.mean(fl.softmax_cross_entropy(logits, label))
    return loss, {"x": normal(5, 8), "label": [0, 1, 2, 1, 0]}


def rnn(activation=fl.tanh, steps=6):
    with fl.Program():
        x = fl.data("x", ("time", "batch", 4))
        w, u = fl.parameter("w", (4, 8)), fl.parameter("u", (8, 8))

        def step(x_t, h):
            z = x_t @ w + h @ u
            h = activation(z)
            return h, h

        _, last = fl.recurrent(step, x, fl.zeros(("batch", 8)))
        loss = fl.mean(fl.square(last))
    return loss, {"x": normal(steps, 3, 4)}


def lstm(steps=12, units=16, padded=True):
    with fl.Program():
        x = fl.data("x", ("time", "batch", 6))
        lengths = fl.data("lengths", ("batch",), dtype="int64") if padded else None
        w, b = fl.parameter("w", (6 + units, 4 * units)), fl.parameter("b", (4 * units,))

        def step(x_t, state):
            h, c = state
            gates = fl.split(fl.concatenate([x_t, h], axis=1) @ w + b, 4, axis=1)
            i, f, o = fl.sigmoid(gates[0]), fl.sigmoid(gates[1]), fl.sigmoid(gates[2])
            g = fl.tanh(gates[3])
            c = f * c + i * g
            h = o * fl.tanh(c)
            return h, (h, c)

        zeros = fl.zeros(("batch", units))
        _, (h, c) = fl.recurrent(step, x, (zeros, zeros), lengths=lengths)
        loss = fl.mean(fl.square(h - 0.5)) + fl.mean(c)
    feed = {"x": normal(steps, 2, 6)}
    return loss, feed | ({"lengths": [steps, steps * 2 // 3]} if padded else {})


def nested():
    with fl.Program():
        x = fl.data("x", ("sentence", "word", "batch", 3))
        w, u = fl.parameter("w", (3, 3)), fl.parameter("u", (3, 3))

        def word(x_t, h):
            h = fl.tanh(x_t + h @ w)
            return h, h

        def sentence(words, state):
            _, summary = fl.recurrent(word, words, state)
            return summary, fl.tanh(summary @ u)

        _, last = fl.recurrent(sentence, x, fl.zeros(("batch", 3)))
        loss = fl.sum(last * last)
    return loss, {"x": normal(4, 7, 2, 3)}


def unet(depth=3):
    with fl.Program():
        image = fl.data("image", ("batch", 1, 8, 8))
        h, skips = image, []
        for level in range(depth):
            h = fl.relu(fl.conv2d(h, fl.parameter(f"down{level}", (2, h.shape[1], 1, 1))))
            skips.append(h)
            h = fl.avg_pool2d(h, 2)
        for level, skip in reversed([*enumerate(skips)]):
            rows = np.arange(skip.shape[2]) // 2
            h = fl.concatenate([fl.take(fl.take(h, rows, axis=2), rows, axis=3), skip], axis=1)
            h = fl.tanh(fl.conv2d(h, fl.parameter(f"up{level}", (2, 4, 1, 1))))
        loss = fl.mean(fl.square(h - image))
    return loss, {"image": normal(2, 1, 8, 8)}


def attention(heads=8):
    with fl.Program():
        x = fl.data("x", ("batch", 5, 16))
        outputs = []
        for head in range(heads):
            with fl.name_scope(f"head{head}"):
                q, k, v = (x @ fl.parameter(name, (16, 4)) for name in ("wq", "wk", "wv"))
                weights = fl.softmax(q @ k.mT / 2.0)
                outputs.append(weights @ v)
        mixed = fl.concatenate(outputs, axis=-1) @ fl.parameter("wo", (4 * heads, 16))
        loss = fl.mean(fl.square(layers.layer_norm(x + mixed) - x))
    return loss, {"x": normal(2, 5, 16)}


def penalty():
    with fl.Program():
        x = fl.data("x", ("batch", 4))
        y = fl.sum(fl.tanh(x @ fl.parameter("w", (4, 3))))
        (slope,) = fl.gradients(y, [x])
        loss = y + fl.mean(fl.square(slope))
    return loss, {"x": normal(3, 4)}


def branches():
    with fl.Program():
        x = fl.data("x", (3,))
        w = fl.parameter("w", (3,))
        y = fl.cond(fl.sum(x) > 0, lambda: fl.tanh(x * w), lambda: w * 2)
        y = fl.while_loop(lambda y: fl.sum(y * y) < 9, lambda y: y * 2 + w, y)
        loss = fl.sum(y * fl.stop_gradient(fl.exp(w)))
    return loss, {"x": [1.0, 2.0, 3.0]}


def unrolled(steps):
    with fl.Program():
        x = fl.data("x", (steps, 2))
        w = fl.parameter("w", (2,))
        h = fl.zeros((2,))
        for t in range(steps):
            h = fl.tanh(w * h + x[t])
        loss = fl.sum(h)
    return loss, {"x": normal(steps, 2)}


def tangle(ops, reach=6, seed=0):
    """No repeats and no scopes: each op reads earlier values, up to `reach` back, at random."""
    random = np.random.default_rng(seed)
    with fl.Program():
        values = [fl.data("x", (2,)) * fl.parameter("w", (2,))]
        for kind, back in zip(random.integers(6, size=ops), random.random(ops), strict=True):
            other = values[-1 - int(back * min(reach, len(values)))]
            if kind < 3:
                values.append((fl.tanh, fl.sin, fl.sigmoid)[kind](values[-1]))
            else:
                values.append((fl.add, fl.multiply, fl.subtract)[kind - 3](values[-1], other))
        loss = fl.sum(values[-1])
    return loss, {"x": [0.5, -0.5]}


def hostile():
    with fl.Program():
        total = fl.data("<b>x</b>", (2,))
        for name in HOSTILE:
            total = total * fl.parameter(name, value=np.ones(2, "float32"))
        with fl.name_scope("<i>scope</i>"):
            loss = fl.sum(total).named("<u>loss</u>")
    return loss, {"<b>x</b>": [1.0, 2.0]}
