"""One Adam step of each book model, on both back ends beside PyTorch eager."""

import sys

import fluidnb as fl
from benchmarks.book import MODELS
from benchmarks.harness import peer, print_table
from benchmarks.ops import BACKENDS, COLUMNS, compared, settle_allocator

# Small enough that neither side fits its one batch, which would fill it with slow denormals.
RATE = 1e-6


def ours(model, backend):
    update, executor = fl.optimizer.Adam(RATE).minimize(model.loss), fl.Executor(backend=backend)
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
            runs = [ours(model, backend) for backend in BACKENDS]
            row += compared(runs, torch and theirs(torch, name, model))
        yield row


def main(names=MODELS):
    print_table("The book's models, one Adam step, float32", ["Model", *COLUMNS], _rows(names))


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
