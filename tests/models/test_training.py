import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fluidnb as fl
from fluidnb.optimizer import SGD, Adam


class Recorder(fl.Executor):
    def __init__(self, interrupt_at=None):
        super().__init__()
        self.feeds, self.interrupt_at = [], interrupt_at

    def run(self, program, feed, fetch_list):
        if len(self.feeds) == self.interrupt_at:
            raise KeyboardInterrupt
        self.feeds.append(feed)
        return super().run(program, feed, fetch_list)


def model(seed=0):
    """Time-major inputs, batch-major targets, and data with no batch axis."""
    with fl.Program(seed):
        x, y = fl.data("x", ("time", "batch")), fl.data("y", "batch")
        guess = fl.layers.fc(fl.dropout(x.T[:, :, None], 0.2), 1)
        guess = fl.layers.batch_norm(guess.sum(1))[:, 0] * fl.data("scale", ())
        return fl.mean(fl.squared_error(guess, y))


FEED = {"x": np.arange(10.0) * np.ones((3, 1)), "y": np.arange(10.0), "scale": 1}


def batches(seed=0, **settings):
    recorder = Recorder()
    fl.train(model(seed), FEED, SGD(0.01), executor=recorder, progress=False, **settings)
    for feed in recorder.feeds:
        assert_array_equal(feed["x"], [feed["y"]] * 3)
    return [feed["y"].tolist() for feed in recorder.feeds]


def test_each_epoch_has_every_row_once_in_a_seeded_order():
    seen = batches(epochs=2, batch_size=4)
    assert [*map(len, seen)] == [4, 4, 2] * 2
    first, second = np.concatenate(seen).reshape(2, 10)
    assert sorted(first) == sorted(second) == [*range(10)] and (first != second).any()
    assert seen == batches(epochs=2, batch_size=4) != batches(1, epochs=2, batch_size=4)
    assert batches(batch_size=5, shuffle=False) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert batches(epochs=2) == [[*range(10)]] * 2


def test_the_bar_shows_the_loss_and_the_history_has_each_step(capsys):
    pytest.importorskip("tqdm")
    history = fl.train(Adam(0.1).minimize(model()), FEED, epochs=30, batch_size=5)
    assert len(history) == 60 and len(history.epochs) == 30 and history.stopped is None
    assert history.epochs[-1] < history.epochs[0] / 4
    assert f"loss {history[-1]:.4g}" in "".join(capsys.readouterr())


def test_ctrl_c_returns_the_history_so_far():
    history = fl.train(model(), FEED, SGD(0.01), epochs=9, executor=Recorder(4), progress=False)
    assert len(history) == 4 and history.stopped == "interrupted"


def test_save_load_and_continue_equals_an_unbroken_run(tmp_path):
    def start():
        loss = model()
        with loss.program:
            return Adam(fl.data("rate", ())).minimize(loss)

    def train(update, epochs):
        feed = FEED | {"rate": lambda step: 0.1 / (1 + step)}
        return fl.train(update, feed, epochs=epochs, batch_size=4, progress=False)

    whole, broken = start(), start()
    unbroken, before = train(whole, 4), train(broken, 2)
    fl.save(broken.program, tmp_path / "half")
    loaded = fl.load(tmp_path / "half")
    assert before + train(loaded.var(broken.name), 2) == unbroken
    for name in ("batch_norm_0/mean", "fc_0/weight"):
        assert_array_equal(loaded.var(name).value, whole.program.var(name).value)


@pytest.mark.parametrize("start", [0.5, 0], ids=["in the loss", "in the gradient"])
def test_a_nan_stops_training_where_it_can_be_diagnosed(start):
    with fl.Program():
        w = fl.parameter("w", (), value=start)
        loss = fl.sqrt(w)
    with pytest.warns(RuntimeWarning, match="became nan"):
        history = fl.train(loss, {}, SGD(0.1), epochs=99, progress=False)
    assert np.isnan(history[-1]) and np.isfinite(history[:-1]).all()
    assert -1 < w.value <= 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"optimizer": None}, "with an optimizer"),
        ({"optimizer": Adam}, "with an optimizer"),
        ({"batch_size": 0}, "batch_size"),
        ({"epochs": 1.5}, "epochs"),
        ({"executor": "cuda"}, "fl.Executor"),
        ({"feed": FEED | {"y": np.zeros(9)}}, "One name is one size"),
        ({"feed": {"scale": 1}, "batch_size": 2}, "no rows"),
        ({"feed": {"x": FEED["x"]}}, "lacks"),
        ({"learning_rate": 1}, "It takes"),
    ],
)
def test_a_bad_call_changes_nothing(arguments, words):
    loss = model()
    listing = str(loss.program)
    with pytest.raises(fl.Error, match=words):
        fl.train(loss, **{"feed": FEED, "optimizer": SGD(0.1), "progress": False} | arguments)
    assert str(loss.program) == listing
