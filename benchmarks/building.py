"""From an empty program to its first gradient, and the memory that a run needs."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np

import fluidnb as fl
from benchmarks.harness import duration, once, peer, print_table, side_by_side

STEPS, BATCH, WIDTH, HIDDEN = 100, 4, 16, 32
CHAIN, ELEMENTS = 50, 2_000_000


def in_fresh_process(call, rounds=3):
    """The best of the times that a function of this module returns; imports are not timed."""
    code = f"from benchmarks.building import *; print({call})"
    command = [sys.executable, "-c", code]
    return min(float(subprocess.check_output(command)) for _ in range(rounds))


def long_chain(tanh, h, w, ops):
    """Elementwise ops with a broadcast weight, a scalar and a value that is used twice."""
    for _ in range(ops // 4):
        h = tanh(h * w + 1.0) * h
    return h.sum()


def build_fluidnb(ops):
    def build():
        with fl.Program():
            x, w = fl.data("x", ("batch", 4)), fl.parameter("w", (4,))
            fl.append_backward(long_chain(fl.tanh, x, w, ops))

    return once(build)


def build_torch(ops):
    """Eager PyTorch keeps no graph of its backward pass, so this is one run on tiny arrays."""
    torch = peer("torch")
    x, w = torch.ones(2, 4), torch.ones(4, requires_grad=True)
    return once(lambda: long_chain(torch.tanh, x, w, ops).backward())


def build_jax(ops):
    """Tracing the gradient to a jaxpr, with no compilation."""
    jax = peer("jax")
    x, w = jax.numpy.ones((2, 4)), jax.numpy.ones(4)
    return once(
        lambda: jax.make_jaxpr(jax.grad(lambda w: long_chain(jax.numpy.tanh, x, w, ops)))(w)
    )


def building_rows():
    for ops in (10_000, 100_000):
        ours = in_fresh_process(f"build_fluidnb({ops})")
        torch = peer("torch") and in_fresh_process(f"build_torch({ops})")
        # The longer trace takes JAX over a minute.
        jax = peer("jax") and in_fresh_process(f"build_jax({ops})", 1) if ops == 10_000 else None
        yield f"{ops:,}", duration(ours), duration(torch), duration(jax)


def lstm_arrays():
    random = np.random.default_rng(0)
    shapes = [(STEPS, BATCH, WIDTH), (WIDTH, 4 * HIDDEN), (HIDDEN, 4 * HIDDEN), (4 * HIDDEN,)]
    return [random.normal(0, 0.2, shape).astype("float32") for shape in shapes]


def lstm_step(tanh, sigmoid, split, w, u, b):
    def step(x_t, state):
        h, c = state
        i, f, g, o = split(x_t @ w + h @ u + b)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)
        return h, (h, c)

    return step


def lstm_fluidnb():
    """Builds the model, and returns a function that gives its gradients. So do the next two."""
    sequence, *values = lstm_arrays()
    with fl.Program() as program:
        x = fl.data("x", ("time", "batch", WIDTH))
        weights = [fl.parameter(name, value=a) for name, a in zip("wub", values, strict=True)]
        step = lstm_step(fl.tanh, fl.sigmoid, lambda z: fl.split(z, 4, axis=1), *weights)
        outputs, _ = fl.recurrent(step, x, (fl.zeros(("batch", HIDDEN)),) * 2)
        gradients = [g for _, g in fl.append_backward(fl.sum(outputs))]
    executor = fl.Executor(backend="numpy")
    return lambda: executor.run(program, {"x": sequence}, gradients)


def lstm_torch():
    torch = peer("torch")
    sequence, *weights = map(torch.from_numpy, lstm_arrays())
    weights = [w.requires_grad_() for w in weights]
    step = lstm_step(torch.tanh, torch.sigmoid, lambda z: z.chunk(4, 1), *weights)

    def gradients():
        state, outputs = (torch.zeros(BATCH, HIDDEN),) * 2, []
        for x_t in sequence:
            output, state = step(x_t, state)
            outputs.append(output)
        return torch.autograd.grad(torch.stack(outputs).sum(), weights)

    return gradients


def lstm_jax():
    jax = peer("jax")
    jnp = jax.numpy
    sequence, *weights = lstm_arrays()

    def loss(weights, sequence):
        step = lstm_step(jnp.tanh, jax.nn.sigmoid, lambda z: jnp.split(z, 4, 1), *weights)
        start = (jnp.zeros((BATCH, HIDDEN)),) * 2
        return jax.lax.scan(lambda state, x_t: step(x_t, state)[::-1], start, sequence)[1].sum()

    compiled = jax.jit(jax.grad(loss))
    return lambda: jax.block_until_ready(compiled(weights, sequence))


LSTMS = {"fluidnb": lstm_fluidnb, "torch": lstm_torch, "jax": lstm_jax}
TITLES = {"fluidnb": "fluidnb", "torch": "PyTorch eager", "jax": "jax.jit with lax.scan"}


def first_gradient(name):
    module = peer(name)
    if name == "jax":
        module.devices()  # starting its back end counts as part of the import
    np.random.default_rng()  # NumPy imports this on first use
    gc.collect()
    return once(lambda: LSTMS[name]()())


def lstm_rows():
    models = {name: build() for name, build in LSTMS.items() if peer(name)}
    for model in models.values():
        for found, expected in zip(model(), models["fluidnb"](), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
    later = dict(zip(models, side_by_side(*models.values()), strict=True))
    first = {name: in_fresh_process(f"first_gradient({name!r})") for name in models}
    for name in models:
        yield (
            TITLES[name],
            duration(first[name]),
            f"{first[name] / first['fluidnb']:.1f}x",
            duration(later[name]),
            f"{later[name] / later['fluidnb']:.1f}x",
        )


def tanh_chain(tanh, h, w):
    for _ in range(CHAIN):
        h = tanh(h if w is None else h * w)
    return h


def arrays_fluidnb(x, backward):
    with fl.Program() as program:
        w = fl.parameter("w", value=1.1) if backward else None
        y = tanh_chain(fl.tanh, fl.data("x", ("n",)), w)
    fetches = fl.gradients(y.sum(), [w]) if backward else [y]
    executor = fl.Executor(backend="numpy")
    executor.plan(program, fetches)
    tracemalloc.start()
    executor.run(program, {"x": x}, fetches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / x.nbytes


def arrays_torch(x, backward):
    torch = peer("torch")
    w = torch.tensor(1.1, requires_grad=True) if backward else None
    with torch.profiler.profile(profile_memory=True) as profile:
        y = tanh_chain(torch.tanh, torch.from_numpy(x), w)
        if backward:
            y.sum().backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return np.cumsum(changes).max() / x.nbytes


def arrays_jax(x, backward):
    """What the compiler says that it needs."""
    jax = peer("jax")

    def chain(w, x):
        return tanh_chain(jax.numpy.tanh, x, w if backward else None)

    function = jax.grad(lambda w, x: chain(w, x).sum()) if backward else chain
    memory = jax.jit(function).lower(1.1, x).compile().memory_analysis()
    return (memory.temp_size_in_bytes + memory.output_size_in_bytes) / x.nbytes


def memory_rows():
    x = np.linspace(-1, 1, ELEMENTS, dtype="float32")
    measures = {"fluidnb": arrays_fluidnb, "torch": arrays_torch, "jax": arrays_jax}
    for title, backward in (
        (f"{CHAIN} tanh, forward only", False),
        (f"{CHAIN} multiply-then-tanh, with backward", True),
    ):
        yield title, *(f"{f(x, backward):.1f}" if peer(n) else "-" for n, f in measures.items())


def main():
    print_table(
        "Building a program and its backward pass",
        ["Forward ops", "fluidnb", "PyTorch eager, one run", "jax.make_jaxpr of grad"],
        building_rows(),
    )
    print_table(
        f"A user-written LSTM: {STEPS} steps, batch {BATCH}, hidden {HIDDEN}",
        ["", "Building to first gradient", "Against fluidnb", "Later steps", "Against fluidnb"],
        lstm_rows(),
    )
    print_table(
        f"Peak memory beyond the feed, in arrays of {ELEMENTS:,} floats",
        ["Chain", "fluidnb", "PyTorch eager", "jax.jit"],
        list(memory_rows()),  # first, since the profiler prints as it goes
    )
