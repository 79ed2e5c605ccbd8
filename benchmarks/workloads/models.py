"""Each model gives (weights, data, loss), where `loss(xp, weights, data)` builds the scalar."""

import numpy as np


def normal(random, *shape):
    return (random.normal(size=shape) / np.sqrt(shape[0] if len(shape) > 1 else 100)).astype(
        "float32"
    )


def _tanh(xp, w, x, h):
    h = xp.tanh(x @ w["w"] + h[0] @ w["u"] + w["b"])
    return (h,)


def _gru(xp, w, x, h):
    xr, xz, xn = xp.chunks(x @ w["w"] + w["b"], 3)
    hr, hz, hn = xp.chunks(h[0] @ w["u"], 3)
    z = xp.sigmoid(xz + hz)
    return ((1 - z) * xp.tanh(xn + xp.sigmoid(xr + hr) * hn) + z * h[0],)


def _gated(xp, z, c):
    i, f, g, o = xp.chunks(z, 4)
    c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
    return xp.sigmoid(o) * xp.tanh(c), c


def _lstm(xp, w, x, h):
    return _gated(xp, x @ w["w"] + h[0] @ w["u"] + w["b"], h[1])


def _normed_lstm(xp, w, x, h):
    return _gated(xp, xp.layer_norm(x @ w["w"] + h[0] @ w["u"], 1 + w["gain"], w["b"]), h[1])


def _light_gru(xp, w, x, h):
    z, n = xp.chunks(x @ w["w"] + h[0] @ w["u"] + w["b"], 2)
    z = xp.sigmoid(z)
    return (z * h[0] + (1 - z) * xp.relu(n),)


def _multiplicative(xp, w, x, h):
    a, b = x @ w["w"], h[0] @ w["u"]
    return (0.9 * h[0] + 0.1 * xp.tanh(w["gain"] * a * b + a + b + w["b"]),)


# name: (step, gates, states)
CELLS = {
    "tanh": (_tanh, 1, 1),
    "GRU": (_gru, 3, 1),
    "LSTM": (_lstm, 4, 2),
    "LSTM, layer norm": (_normed_lstm, 4, 2),
    "light GRU": (_light_gru, 2, 1),
    "multiplicative": (_multiplicative, 1, 1),
}


def cell(name, batch, features, hidden, steps=100):
    step, gates, states = CELLS[name]
    random, width = np.random.default_rng(0), gates * hidden
    shapes = {"w": (features, width), "u": (hidden, width), "b": (width,)}
    shapes |= {"gain": (width,)} if step in (_normed_lstm, _multiplicative) else {}
    weights = {key: normal(random, *shape) for key, shape in shapes.items()}

    def loss(xp, w, data):
        outputs = xp.scan(lambda x, h: step(xp, w, x, h), data["x"], states, hidden)
        return (outputs * outputs).mean()

    return weights, {"x": random.normal(size=(steps, batch, features)).astype("float32")}, loss


def classifier(random, batch, features, shapes):
    weights = {key: normal(random, *shape) for key, shape in shapes.items()}
    data = {"x": random.normal(size=(batch, *features)).astype("float32")}
    return weights, data | {"label": random.integers(10, size=batch)}


def mlp(batch, features, hidden):
    shapes = {"w1": (features, hidden), "w2": (hidden, hidden), "w3": (hidden, 10)}
    shapes |= {"b1": (hidden,), "b2": (hidden,), "b3": (10,)}

    def loss(xp, w, data):
        x = xp.relu(xp.relu(data["x"] @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"])
        return xp.cross_entropy(x @ w["w3"] + w["b3"], data["label"])

    return *classifier(np.random.default_rng(0), batch, (features,), shapes), loss


def cnn(batch, side, first, second):
    flat = second * (side // 4) ** 2
    shapes = {"k1": (first, 1, 3, 3), "k2": (second, first, 3, 3), "w": (flat, 10)}
    shapes |= {"b1": (first,), "b2": (second,), "b": (10,)}

    def loss(xp, w, data):
        x = xp.pool(xp.relu(xp.conv(data["x"], w["k1"], w["b1"])))
        x = xp.pool(xp.relu(xp.conv(x, w["k2"], w["b2"])))
        return xp.cross_entropy(x.reshape(-1, flat) @ w["w"] + w["b"], data["label"])

    return *classifier(np.random.default_rng(0), batch, (1, side, side), shapes), loss


def attention(batch, length, width, heads):
    shapes = dict.fromkeys(("q", "k", "v", "o"), (width, width)) | {"out": (width, 10)}
    shapes |= {
        "up": (width, 2 * width),
        "down": (2 * width, width),
        "gain": (width,),
        "b": (width,),
    }

    def loss(xp, w, data):
        x = data["x"]
        q, k, v = (
            (x @ w[n]).reshape(-1, length, heads, width // heads).swapaxes(1, 2) for n in "qkv"
        )
        mixed = xp.attention(q, k, v).swapaxes(1, 2).reshape(-1, length, width)
        x = xp.layer_norm(x + mixed @ w["o"], 1 + w["gain"], w["b"])
        x = x + xp.relu(x @ w["up"]) @ w["down"]
        return xp.cross_entropy(x.mean(1) @ w["out"], data["label"])

    return *classifier(np.random.default_rng(0), batch, (length, width), shapes), loss


MODELS = {"cell": cell, "mlp": mlp, "cnn": cnn, "attention": attention}
