"""Models of other kinds than the cells and classifiers in `models`, in the same form."""

import numpy as np

from benchmarks.workloads.models import CELLS, classifier, normal


def _weights(random, shapes):
    return {name: normal(random, *shape) for name, shape in shapes.items()}


def _floats(random, *shape):
    return random.normal(size=shape).astype("float32")


def transformer(batch, length, width, depth, words=500, heads=4):
    """A causal language model whose embedding is also its output layer."""
    block = {"qkv": (width, 3 * width), "o": (width, width), "up": (width, 4 * width)}
    block |= {"down": (4 * width, width)} | dict.fromkeys(("g1", "b1", "g2", "b2"), (width,))
    shapes = {f"{name}_{i}": shape for i in range(depth) for name, shape in block.items()}
    random = np.random.default_rng(0)
    future = np.triu(np.full((length, length), -1e9, "float32"), 1)

    def loss(xp, w, data):
        x = w["table"][data["x"]] + w["places"]
        for i in range(depth):
            normed = xp.layer_norm(x, 1 + w[f"g1_{i}"], w[f"b1_{i}"])
            q, k, v = (
                part.reshape(-1, length, heads, width // heads).swapaxes(1, 2)
                for part in xp.chunks(normed @ w[f"qkv_{i}"], 3)
            )
            scores = q @ k.swapaxes(2, 3) * (width // heads) ** -0.5 + xp.constant(future)
            mixed = (xp.softmax(scores) @ v).swapaxes(1, 2).reshape(-1, length, width)
            x = x + mixed @ w[f"o_{i}"]
            normed = xp.layer_norm(x, 1 + w[f"g2_{i}"], w[f"b2_{i}"])
            x = x + xp.gelu(normed @ w[f"up_{i}"]) @ w[f"down_{i}"]
        return xp.cross_entropy(x.reshape(-1, width) @ w["table"].T, data["label"].reshape(-1))

    data = {name: random.integers(words, size=(batch, length)) for name in ("x", "label")}
    return (
        _weights(random, shapes | {"table": (words, width), "places": (length, width)}),
        data,
        loss,
    )


def resnet(batch, side, channels, depth):
    shapes = {f"k{i}": (channels, channels, 3, 3) for i in range(2 * depth)}
    shapes |= {f"b{i}": (channels,) for i in range(2 * depth)}
    shapes |= {"k": (channels, 3, 3, 3), "b": (channels,), "w": (channels, 10)}

    def normed(x):
        x = x - x.mean((0, 2, 3), keepdims=True)
        return x / ((x * x).mean((0, 2, 3), keepdims=True) + 1e-5) ** 0.5

    def loss(xp, w, data):
        x = xp.conv(data["x"], w["k"], w["b"])
        for i in range(0, 2 * depth, 2):
            inner = xp.relu(normed(xp.conv(x, w[f"k{i}"], w[f"b{i}"])))
            x = xp.relu(x + normed(xp.conv(inner, w[f"k{i + 1}"], w[f"b{i + 1}"])))
        return xp.cross_entropy(x.mean((2, 3)) @ w["w"], data["label"])

    return *classifier(np.random.default_rng(0), batch, (3, side, side), shapes), loss


def siren(batch, width, depth):
    """A network of sines."""
    shapes = {f"w{i}": (width, width) for i in range(depth)} | {"w": (2, width), "v": (width, 10)}

    def loss(xp, w, data):
        x = xp.sin(30 * (data["x"] @ w["w"]))
        for i in range(depth):
            x = xp.sin(x @ w[f"w{i}"])
        return xp.cross_entropy(x @ w["v"], data["label"])

    return *classifier(np.random.default_rng(0), batch, (2,), shapes), loss


def deep(batch, width, depth):
    """A narrow residual network, for its number of ops."""
    shapes = {f"w{i}": (width, width) for i in range(depth)} | {"v": (width, 10)}
    shapes |= {f"{name}{i}": (width,) for i in range(depth) for name in "gb"}

    def loss(xp, w, data):
        x = data["x"]
        for i in range(depth):
            x = x + 0.1 * xp.tanh(xp.layer_norm(x, 1 + w[f"g{i}"], w[f"b{i}"]) @ w[f"w{i}"])
        return xp.cross_entropy(x @ w["v"], data["label"])

    return *classifier(np.random.default_rng(0), batch, (width,), shapes), loss


def recommender(batch, rows, width):
    """Two large tables, of which a step reads a few rows."""
    random = np.random.default_rng(0)
    shapes = {"users": (rows, width), "items": (rows, width), "w": (width, 10)}

    def loss(xp, w, data):
        pairs = w["users"][data["user"]] * w["items"][data["item"]]
        return xp.cross_entropy(pairs @ w["w"], data["label"])

    data = {name: random.integers(rows, size=batch) for name in ("user", "item")}
    return _weights(random, shapes), data | {"label": random.integers(10, size=batch)}, loss


def _sequence_model(step, shapes, batch, features, hidden, steps, states=1, **more):
    random = np.random.default_rng(0)

    def loss(xp, w, data):
        outputs = xp.scan(
            lambda x, h: step(xp, w, x, h), data["x"], states, hidden, data.get("lengths")
        )
        return (outputs * outputs).mean()

    return _weights(random, shapes), {"x": _floats(random, steps, batch, features), **more}, loss


def uneven(batch, features, hidden, steps=100):
    """An LSTM over sequences of different lengths."""
    shapes = {"w": (features, 4 * hidden), "u": (hidden, 4 * hidden), "b": (4 * hidden,)}
    lengths = np.random.default_rng(0).integers(steps // 2, steps + 1, batch)
    step = CELLS["LSTM"][0]
    return _sequence_model(step, shapes, batch, features, hidden, steps, 2, lengths=lengths)


def ode(batch, features, hidden, steps=50):
    """A driven neural ODE, by Runge-Kutta steps."""

    def step(xp, w, x, states):
        def slope(h):
            return xp.tanh(h @ w["u"] + x @ w["w"]) @ w["v"]

        (h,) = states
        a = slope(h)
        b = slope(h + 0.05 * a)
        c = slope(h + 0.05 * b)
        return (h + (a + 2 * b + 2 * c + slope(h + 0.1 * c)) / 60,)

    shapes = {"w": (features, 2 * hidden), "u": (hidden, 2 * hidden), "v": (2 * hidden, hidden)}
    return _sequence_model(step, shapes, batch, features, hidden, steps)


def oscillator(batch, features, hidden, steps=100):
    """A cell with no product on its state, and with sines."""

    def step(xp, w, x, states):
        angle, gate = xp.chunks(x @ w["w"], 2)
        keep, (a, b) = xp.sigmoid(gate + w["b"]), states
        cos, sin = xp.cos(angle), xp.sin(angle)
        return keep * (cos * a - sin * b) + 1 - keep, keep * (sin * a + cos * b)

    shapes = {"w": (features, 2 * hidden), "b": (hidden,)}
    return _sequence_model(step, shapes, batch, features, hidden, steps, 2)


def memory_cell(batch, features, hidden, steps=50, slots=24):
    """A cell that attends to learned slots at each step."""

    def step(xp, w, x, states):
        (h,) = states
        scores = xp.tanh((h @ w["q"])[:, None] + w["keys"]) @ w["score"]
        return (xp.tanh(x @ w["w"] + xp.softmax(scores) @ w["values"]),)

    shapes = {"w": (features, hidden), "q": (hidden, hidden), "score": (hidden,)}
    shapes |= dict.fromkeys(("keys", "values"), (slots, hidden))
    return _sequence_model(step, shapes, batch, features, hidden, steps)


MODELS = {
    build.__name__: build
    for build in (
        transformer,
        resnet,
        siren,
        deep,
        recommender,
        uneven,
        ode,
        oscillator,
        memory_cell,
    )
}
