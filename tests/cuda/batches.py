"""The programs that every proof covers, in batches whose kernels are compiled together."""

import functools

import fluidnb as fl
from benchmarks.book import MODELS
from tests.core.agreement import with_gradients
from tests.core.random_programs import random_program
from tests.core.rearranging import rearrangement
from tests.cuda import shapes
from tests.cuda.support import NUMPY, Job
from tests.ops.cases import SIZES, Case, draw
from tests.ops.table import ROWS


def table_job(place):
    """Rows take turns at float32 and float64, and at named and fixed sizes."""
    row, dtype, named = ROWS[place], ("float32", "float64")[place % 3 == 2], place % 2 == 0
    arrays = draw(row, dtype=dtype)
    case = Case(row, arrays, named=named)
    fetches = [v for v in (*case.outputs, *case.first[1].values()) if v is not None]
    others, feeds = [draw(row, dtype=dtype, kinks=True)], [case.with_upstream(arrays)]
    if named:  # past one warp, and no multiple of it
        last = max((i.axes.split() or [""])[-1] for i in row.inputs.values()) if row.inputs else ""
        others += [draw(row, SIZES | {last: 37}, dtype), draw(row, dict.fromkeys(SIZES, 1), dtype)]
    for inputs in others:
        try:
            NUMPY.run(case.program, feed := case.with_upstream(inputs), fetches)
        except fl.Error:  # the op does not take these sizes
            continue
        feeds.append(feed)
    return Job(f"{row}, {dtype}", case.program, fetches, feeds)


def random_job(seed):
    case = random_program(seed, dtype=("float32", "float64")[seed % 2])
    fetches = [*case.values, *with_gradients(case.loss)]
    return Job(f"random program {seed}", case.program, fetches, [case.feed])


def rearranging_job(seed):
    program, fetches, *feeds = rearrangement(seed)
    try:
        NUMPY.run(program, feeds[1], fetches)
    except fl.Error:
        feeds.pop()
    return Job(f"rearrangement {seed}", program, fetches, feeds)


def book_job(name):
    book = MODELS[name]("tiny")
    feeds = [book.examples(batch) for batch in (5, 2)]
    return Job(name, book.program, with_gradients(book.loss), feeds)


_PARTS = 4
BATCHES = {
    **{
        f"op table {n}": lambda n=n: map(table_job, range(len(ROWS))[n::_PARTS])
        for n in range(_PARTS)
    },
    "book models": lambda: map(book_job, MODELS),
    "random programs": lambda: [*map(random_job, range(12)), *map(rearranging_job, range(25))],
    "arrangements": shapes.jobs,
}


@functools.cache
def batch(name):
    return [*BATCHES[name]()]
