"""What the debugger costs, in plain forward-and-backward runs on the NumPy path."""

import functools

import numpy as np

import fluidnb as fl
from benchmarks.book import MODELS
from benchmarks.harness import duration, once, peer, print_table, side_by_side
from benchmarks.ops import settle_allocator

STEPS, BATCH, FEATURES, HIDDEN = 20, 4, 8, 16  # an LSTM of 1,600 parameters


def small_lstm():
    with fl.Program():
        y, _ = fl.layers.lstm(fl.data("x", ("time", "batch", FEATURES)), HIDDEN)
    return fl.mean(y * y), {"x": np.random.default_rng(0).normal(size=(STEPS, BATCH, FEATURES))}


def book(name, size):
    model = MODELS[name](size)
    return model.loss, model.feed


CASES = {
    "LSTM, 20 steps": (small_lstm, "sigmoid"),
    "MLP, small": (lambda: book("digits_mlp", "small"), "relu"),
    "MLP, large": (lambda: book("digits_mlp", "large"), "matmul"),
    "CNN, small": (lambda: book("digits_cnn", "small"), "relu"),
    "CNN, large": (lambda: book("digits_cnn", "large"), "relu"),
    "word2vec, large": (lambda: book("word2vec", "large"), "sigmoid"),
    "Encoder-decoder, small": (lambda: book("encoder_decoder", "small"), "tanh"),
}


def costs(build, spoilt):
    loss, feed = build()
    program, executor = loss.program, fl.Executor(backend="numpy")
    feed = {name: np.asarray(array, program.var(name).dtype) for name, array in feed.items()}
    fetches = [loss, *(gradient for _, gradient in fl.append_backward(loss))]
    right = fl.registry.lookup(spoilt).rule

    def wrong(dy, y, *inputs):
        return right(2 * dy, y, *inputs)

    def find_fault():
        with fl.override_gradient(spoilt, wrong):
            assert not fl.check_gradients(loss, feed).ok

    first = once(lambda: fl.check_gradients(loss, feed).raise_if_failed())
    plain, *others = side_by_side(
        lambda: executor.run(program, feed, fetches),
        lambda: fl.check_gradients(loss, feed),
        find_fault,
        lambda: fl.trace(loss, feed),
        lambda: fl.diagnose(loss, feed),
        rounds=2,
    )
    size = sum(w.size for w in program.parameters)
    return f"{size:,}", duration(plain), *(f"{t / plain:.1f}" for t in others), duration(first)


def gradcheck_seconds(torch):
    """The same LSTM as a Python loop, under `gradcheck`'s defaults."""
    x = torch.tensor(small_lstm()[1]["x"])
    shapes = (FEATURES, 4 * HIDDEN), (HIDDEN, 4 * HIDDEN), (4 * HIDDEN,)
    weights = [(0.2 * torch.randn(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]

    def loss(w, u, b):
        h = c = torch.zeros(BATCH, HIDDEN, dtype=torch.float64)
        outputs = []
        for x_t in x:
            i, f, g, o = (x_t @ w + h @ u + b).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs.append(h := o.sigmoid() * c.tanh())
        return torch.stack(outputs).square().mean()

    return once(lambda: torch.autograd.gradcheck(loss, weights))


def against_gradcheck(torch):
    theirs = gradcheck_seconds(torch)
    for every_element in (False, True):
        first, check = (
            functools.partial(fl.check_gradients, *small_lstm(), every_element) for _ in range(2)
        )
        times = once(first), once(check), min(once(check), once(check))
        check().raise_if_failed()
        ratios = (f"{duration(t)} ({theirs / t:.0f}x)" for t in times)
        yield f"every_element={every_element}", *ratios, duration(theirs)


def main():
    settle_allocator()
    header = [
        "Model",
        "Parameters",
        "Plain run",
        "Check",
        "With a fault",
        "Trace",
        "Diagnose",
        "First check",
    ]
    rows = ((name, *costs(*case)) for name, case in CASES.items())
    print_table("The debugger's cost in plain runs, all warm", header, rows)
    if torch := peer("torch"):
        header = ["check_gradients", "First call", "Another model", "Later calls", "gradcheck"]
        print_table("A 1,600-parameter, 20-step LSTM", header, against_gradcheck(torch))
