import pytest
from numpy.testing import assert_allclose

import fluidnb as fl
from benchmarks.book import MODELS
from tests.ops.cases import run

# Passes over 960 examples, and what the loss on new examples must then be below.
GOALS = {
    "linear_regression": (25, 0.01),
    "digits_mlp": (8, 0.4),
    "digits_cnn": (6, 0.2),
    "word2vec": (6, 0.7),
    "sentiment_lstm": (6, 0.25),
    "encoder_decoder": (25, 0.5),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_learns(name):
    model, (epochs, goal) = MODELS[name](), GOALS[name]
    unseen = model.examples(300, seed=1)
    (before,) = run(model.program, unseen, [model.loss])
    optimizer = fl.optimizer.Adam(0.01, clip_norm=5)
    fl.train(
        model.loss, model.examples(960), optimizer, epochs=epochs, batch_size=32, progress=False
    )
    assert run(model.program, unseen, [model.loss])[0] < goal < before / 2


@pytest.mark.parametrize("name", MODELS)
def test_its_loss_and_gradients_match_pytorch(torch, name):
    from benchmarks.book.twins import twin

    model = MODELS[name]("small", "float64")
    weights, loss = twin(name, model)
    (theirs := loss()).backward()
    pairs = fl.append_backward(model.loss)
    ours, *gradients = run(model.program, model.feed, [model.loss, *(g for _, g in pairs)])
    assert_allclose(ours, theirs.item())
    for (parameter, _), gradient in zip(pairs, gradients, strict=True):
        wanted = weights[parameter.name].grad
        assert_allclose(gradient, wanted.t() if "_weight" in parameter.name else wanted, atol=1e-10)


@pytest.mark.parametrize("name", MODELS)
def test_save_load_and_continue_equals_an_unbroken_run(name, tmp_path):
    model = MODELS[name]("tiny")
    fetches = [fl.optimizer.Adam(0.01).minimize(model.loss).name]
    run(model.program, model.feed, fetches)
    fl.save(model.program, tmp_path / "model")
    programs = model.program, fl.load(tmp_path / "model")
    unbroken, continued = ([run(p, model.feed, fetches) for _ in range(3)] for p in programs)
    assert unbroken == continued


def test_an_embedding_in_a_step_makes_no_table_sized_array_per_step():
    with fl.Program() as program:
        ids = fl.data("ids", ("time", "batch"), "int64")
        table = fl.parameter("table", (20_000, 16))

        def step(ids_t, h):
            h = fl.tanh(h + fl.embedding(table, ids_t) * table[ids_t - 1])
            return h, h

        loss = fl.sum(fl.recurrent(step, ids, fl.zeros(("batch", 16)))[1])
    lowered = fl.Executor().plan(program, fl.gradients(loss, [table])).lowered.block
    in_steps = [op for op in lowered.walk() if op.block is not lowered]
    assert {op.type for op in in_steps if op.outputs[0].shape == table.shape} <= {"scatter_add"}
    assert not any(op.outputs[0].shape[1:] == table.shape for op in lowered.walk())
