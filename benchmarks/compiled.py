"""The compiled CPU path beside `jax.jit` and PyTorch, in float32, each in a process of its own."""

import math
import statistics
import sys

from benchmarks.harness import duration, peer, print_table
from benchmarks.workloads.timing import MARKS, measure

SIZES = [(4, 16, 32), (16, 32, 64), (32, 64, 128)]  # batch, input, hidden
CELLS = [("cell", name, *s) for name in ("tanh", "GRU", "LSTM", "LSTM, layer norm") for s in SIZES]
# No pass or threshold was tuned on these.
UNTUNED = [
    ("cell", "light GRU", 7, 19, 50),
    ("cell", "light GRU", 24, 100, 100),
    ("cell", "multiplicative", 5, 13, 77),
    ("cell", "GRU", 11, 40, 90),
    ("mlp", 50, 100, 150),
    ("cnn", 20, 12, 6, 12),
    ("attention", 10, 25, 48, 3),
]
OTHER_KINDS = [
    ("transformer", 8, 32, 64, 2),
    ("transformer", 8, 128, 192, 4),
    ("resnet", 16, 16, 16, 2),
    ("resnet", 32, 32, 48, 2),
    ("siren", 1024, 96, 3),
    ("deep", 16, 32, 120),
    ("recommender", 256, 50_000, 32),
    ("uneven", 24, 48, 96),
    ("ode", 12, 8, 40),
    ("oscillator", 16, 24, 200),
    ("memory_cell", 12, 20, 56),
]
TRAINING = [("mlp", 32, 64, 64), ("cnn", 32, 8, 8, 16), ("attention", 16, 16, 32, 4)]
PEERS = [name for name in ("jax", "torch") if peer(name)]


def label(model, *sizes):
    name, *numbers = sizes if model == "cell" else (model, *sizes)
    return f"{name} {tuple(numbers)}"


def warm(framework, case, **options):
    return measure("warm", framework, *case, **options)


def against_peers(title, cases, with_torch_compile=False):
    ratios = []

    def rows():
        for case in cases:
            loss, ours = warm("fluidnb", case, backend="compiled")
            found = [warm(name, case) for name in PEERS]
            assert all(math.isclose(loss, other, rel_tol=1e-3) for other, _ in found), case
            times = [seconds for _, seconds in found]
            ratios.append(min(times, default=ours) / ours)
            extra = [warm("torch", case, compiled=True)[1]] if with_torch_compile else []
            yield label(*case), *map(duration, (ours, *times, *extra)), f"{ratios[-1]:.1f}x"
        yield (
            "Geometric mean",
            *[""] * (1 + len(PEERS) + len(extra)),
            f"{statistics.geometric_mean(ratios):.1f}x",
        )

    names = [*PEERS, *["torch.compile"] * with_torch_compile]
    print_table(title, ["Model", "fluidnb", *names, "Best peer / ours"], rows())


def cells():
    against_peers("User-written cells, 100 steps, forward and backward", CELLS)


def training():
    against_peers("One Adam step", TRAINING)


def untuned():
    against_peers("Cells, models and odd sizes that were not tuned to", UNTUNED)


def other_kinds():
    against_peers("Models of other kinds", OTHER_KINDS)


def torch_compile():
    if peer("torch"):
        against_peers("Beside torch.compile", [*CELLS[6:9], *TRAINING], with_torch_compile=True)


def layer():
    def rows():
        for sizes in SIZES:
            case = ("cell", "LSTM", *sizes)
            ours = warm("fluidnb", case, backend="compiled", builtin=True)[1]
            theirs = warm("torch", case, builtin=True)[1]
            yield sizes, duration(ours), duration(theirs), f"{theirs / ours:.1f}x"

    if peer("torch"):
        print_table("The LSTM layer", ["Sizes", "fluidnb", "nn.LSTM", "Theirs / ours"], rows())


def large():
    def rows():
        lstm = ("cell", "LSTM", 64, 512, 512, 50), 50 * 64 * 2048 * 512 * 5
        mlp = ("mlp", 1024, 1024, 1024), 1024 * 1024 * (5 * 1024 + 3 * 10)
        rate = measure("blas_rate", "numpy", "mlp", 1, 1, 1)
        for case, multiply_adds in (lstm, mlp):
            ours, floor = warm("fluidnb", case, backend="compiled")[1], multiply_adds / rate
            times = [ours, floor, *(warm(name, case)[1] for name in PEERS)]
            yield label(*case), *map(duration, times), f"{ours / floor:.2f}x"

    header = ["Model", "fluidnb", "Products at BLAS's peak", *PEERS, "Ours / products"]
    print_table("Models bound by matrix products", header, rows())


def totals():
    def rows():
        for case in (CELLS[0], *CELLS[6:9], *TRAINING):
            ours, *others = (measure("totals", name, *case) for name in ("fluidnb", *PEERS))
            best = [min(column) for column in zip(*others or [ours], strict=True)]
            yield (
                label(*case),
                *(f"{duration(a)} ({b / a:.1f}x)" for a, b in zip(ours, best, strict=True)),
            )

    header = ["Model", *(f"Step {mark:,}" for mark in MARKS)]
    print_table("From building to the nth step, in total (best peer / ours)", header, rows())


def memory():
    case = ("cell", "LSTM", 32, 64, 128, 1000)
    peaks = [f"{measure('memory', name, *case):.0f} MB" for name in ("fluidnb", *PEERS)]
    print_table("Peak memory over 30 steps", ["Model", "fluidnb", *PEERS], [[label(*case), *peaks]])


PARTS = [cells, layer, training, untuned, other_kinds, large, totals, memory, torch_compile]


def main(names=()):
    for part in PARTS:
        if peer("llvmlite") and (not names or part.__name__ in names):
            part()


if __name__ == "__main__":
    main(sys.argv[1:])
