"""The models of Fluid's book, on generated data, for tests and benchmarks.

`MODELS[name](size, dtype, seed)` gives a `Model`. The sizes are "tiny" (small enough to check
every element), "small" and "large". Only NumPy is needed; `twins` has them in PyTorch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fluidnb as fl
from fluidnb import layers

SIZES = ("tiny", "small", "large")


class Model(NamedTuple):
    program: fl.Program
    loss: fl.Variable
    feed: dict  # one batch
    examples: Callable  # examples(count, seed) is a feed of that many new examples
    prediction: fl.Variable


def _model(loss, prediction, draw, batch):
    program = loss.program

    def examples(count, seed=0):
        drawn = draw(np.random.default_rng([program.seed, seed]), count)
        return {name: array.astype(program.var(name).dtype) for name, array in drawn.items()}

    return Model(program, loss, examples(batch), examples, prediction)


def _sized(size, *choices):
    return choices[SIZES.index(size)]


def _classification_loss(logits):
    return fl.mean(fl.softmax_cross_entropy(logits, fl.data("label", ("batch",), "int64")))


def linear_regression(size="small", dtype="float32", seed=0):
    batch, features = _sized(size, (4, 3), (32, 13), (4096, 512))
    truth = np.random.default_rng(seed).normal(size=(features, 1))

    def draw(random, count):
        x = random.normal(size=(count, features))
        return {"x": x, "y": x @ truth + 2 + random.normal(0, 0.05, (count, 1))}

    with fl.Program(seed):
        guess = layers.fc(fl.data("x", ("batch", features), dtype), 1, name="line")
        loss = fl.mean(fl.squared_error(guess, fl.data("y", ("batch", 1), dtype)))
    return _model(loss, guess, draw, batch)


# Each digit as 5 rows of 3 pixels.
_GLYPHS = (0x7B6F, 0x2C97, 0x73E7, 0x73CF, 0x5BC9, 0x79CF, 0x79EF, 0x7249, 0x7BEF, 0x7BCF)


def _digits(side):
    """Noisy digits at random places on a square image."""
    bits = np.array(_GLYPHS)[:, None] >> np.arange(14, -1, -1) & 1
    glyphs = bits.reshape(10, 5, 3).repeat(side // 6, 1).repeat(side // 4, 2)
    _, height, width = glyphs.shape

    def draw(random, count):
        label = random.integers(10, size=count)
        images = random.normal(0, 0.2, (count, 1, side, side))
        for image, glyph in zip(images, glyphs[label], strict=True):
            top, left = random.integers([side - height + 1, side - width + 1])
            image[0, top : top + height, left : left + width] += glyph
        return {"image": images, "label": label}

    return draw


def digits_mlp(size="small", dtype="float32", seed=0):
    batch, side, hidden = _sized(size, (3, 6, 4), (32, 8, 64), (256, 28, 512))
    with fl.Program(seed):
        x = fl.data("image", ("batch", 1, side, side), dtype).reshape(-1, side * side)
        x = layers.fc(x, hidden, "relu", name="hidden1")
        x = layers.fc(x, hidden, "relu", name="hidden2")
        logits = layers.fc(x, 10, name="output")
        return _model(_classification_loss(logits), logits, _digits(side), batch)


def digits_cnn(size="small", dtype="float32", seed=0):
    batch, side, window, first, second = _sized(
        size, (3, 6, 3, 2, 2), (32, 8, 3, 8, 16), (64, 28, 5, 20, 50)
    )
    with fl.Program(seed):
        x = fl.data("image", ("batch", 1, side, side), dtype)
        x = fl.max_pool2d(layers.conv2d(x, first, window, "relu", padding="same", name="conv1"))
        x = layers.batch_norm(x, name="norm")
        x = fl.max_pool2d(layers.conv2d(x, second, window, "relu", padding="same", name="conv2"))
        logits = layers.fc(x.reshape("batch", -1), 10, name="output")
        return _model(_classification_loss(logits), logits, _digits(side), batch)


def word2vec(size="small", dtype="float32", seed=0):
    """The next word from four earlier ones, which all read one table."""
    batch, words, width, hidden = _sized(
        size, (4, 6, 2, 3), (32, 50, 16, 64), (256, 10000, 64, 256)
    )
    successor = np.random.default_rng(seed).permutation(words)

    def draw(random, count):
        text = [random.integers(words, size=count)]
        for _ in range(4):
            stray = random.integers(words, size=count)
            text.append(np.where(random.random(count) < 0.95, successor[text[-1]], stray))
        return {f"word{i}": text[i] for i in range(4)} | {"label": text[4]}

    with fl.Program(seed):
        context = [fl.data(f"word{i}", ("batch",), "int64") for i in range(4)]
        vectors = [layers.embedding(v, words, width, dtype=dtype, name="shared") for v in context]
        x = layers.fc(fl.concatenate(vectors, 1), hidden, "sigmoid", name="hidden")
        logits = layers.fc(x, words, name="output")
        return _model(_classification_loss(logits), logits, draw, batch)


def _sentences(random, count, time, words):
    """Time-major word ids from 1 up, with 0 past each sentence's length."""
    lengths = random.integers(max(time // 4, 1), time + 1, count)
    lengths[:1] = time
    real = np.arange(time)[:, None] < lengths
    return random.integers(1, words, (time, count)) * real, lengths


def sentiment_lstm(size="small", dtype="float32", seed=0):
    """Whether a sentence, of any length, has more odd words than even ones."""
    batch, time, words, width, hidden = _sized(
        size, (3, 4, 6, 2, 3), (16, 20, 20, 16, 32), (64, 100, 5000, 128, 128)
    )

    def draw(random, count):
        ids, lengths = _sentences(random, count, time, words)
        return {"words": ids, "lengths": lengths, "label": 2 * (ids % 2).sum(0) > lengths}

    with fl.Program(seed):
        ids, lengths = fl.data("words", ("time", "batch"), "int64"), _lengths()
        x = layers.embedding(ids, words, width, dtype=dtype, name="embedding")
        _, (h, _) = layers.lstm(x, hidden, lengths=lengths, name="lstm")
        logits = layers.fc(h[-1], 2, name="output")
        return _model(_classification_loss(logits), logits, draw, batch)


def _lengths():
    return fl.data("lengths", ("batch",), "int64")


def encoder_decoder(size="small", dtype="float32", seed=0):
    """A GRU encoder, and a GRU decoder that attends to it, learning to reverse a sentence."""
    batch, time, words, width, hidden = _sized(
        size, (2, 3, 5, 2, 3), (16, 8, 12, 16, 32), (64, 30, 2000, 128, 256)
    )

    def draw(random, count):
        source, lengths = _sentences(random, count, time, words)
        mirrored = (lengths - 1 - np.arange(time)[:, None]) % time
        target = np.take_along_axis(source, mirrored, 0)
        previous = np.pad(target[:-1], [(1, 0), (0, 0)])
        return {"source": source, "lengths": lengths, "previous": previous, "target": target}

    with fl.Program(seed):
        source, previous, target = (
            fl.data(name, ("time", "batch"), "int64") for name in ("source", "previous", "target")
        )
        lengths = _lengths()
        real = fl.sequence_mask(lengths, source.shape[0])
        x = layers.embedding(source, words, width, dtype=dtype, name="source_words")
        encoded, summary = layers.gru(x, hidden, lengths=lengths, name="encoder")
        memory, visible = encoded.swapaxes(0, 1), real.T[:, None]

        def step(word, h):
            context = fl.attention(h[:, None], memory, memory, visible)[:, 0]
            h = layers.gru_cell(fl.concatenate([word, context], 1), h, name="decoder")
            return h, h

        y = layers.embedding(previous, words, width, dtype=dtype, name="target_words")
        states, _ = fl.recurrent(step, y, summary[-1], lengths)
        logits = layers.fc(states, words, name="output")
        loss = fl.sum(fl.softmax_cross_entropy(logits, target, ignore_index=0)) / fl.sum(lengths)
        return _model(loss, logits, draw, batch)


MODELS = {
    build.__name__: build
    for build in (
        linear_regression,
        digits_mlp,
        digits_cnn,
        word2vec,
        sentiment_lstm,
        encoder_decoder,
    )
}
