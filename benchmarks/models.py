"""One Adam step of each book model, on the NumPy path beside PyTorch eager."""

import sys

import fluidnb as fl
from benchmarks.book import MODELS
from benchmarks.harness import peer, print_table
from benchmarks.ops import compared, settle_allocator

# Small enough that neither side fits its one batch, which would fill it with slow denormals.
RATE = 1e-6


def ours(model):
    update, executor = fl.optimizer.Adam(RATE).minimize(model.loss), fl.Executor()
    return lambda: executor.run(model.program, model.feed, [update])


def theirs(torch, name, model):
    from benchmarks.book.twins import twin

    weights, loss = twin(name, model)
    optimizer = torch.optim.Adam(weights.values(), RATE)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def _rows(names):
    settle_allocator()
    torch = peer("torch")
    for name in names:
        row = [name]
        for model in (MODELS[name]("small"), MODELS[name]("large")):
            row += compared(ours(model), *[theirs(torch, name, model)] if torch else [])
        yield row


def main(names=MODELS):
    header = ["Model", "Small", "PyTorch", "Ratio", "Large", "PyTorch", "Ratio"]
    print_table("The book's models, one Adam step, float32, NumPy path", header, _rows(names))


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
