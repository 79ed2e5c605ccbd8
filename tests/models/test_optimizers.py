import numpy as np
import pytest
from numpy.testing import assert_allclose

import fluidnb as fl
from fluidnb.optimizer import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp
from tests.ops.cases import run

START = {"w": np.array([[1.0, -2], [0.5, 3]]), "b": np.array([0.1, -4])}
PEERS = [
    (SGD, {}, "SGD", {}),
    (Momentum, {}, "SGD", {"momentum": 0.9}),
    (Momentum, {"momentum": 0.5, "nesterov": True}, "SGD", {"momentum": 0.5, "nesterov": True}),
    (Adagrad, {}, "Adagrad", {}),
    (RMSProp, {"rho": 0.9}, "RMSprop", {"alpha": 0.9}),
    (Adam, {}, "Adam", {}),
    (Adam, {"beta1": 0.5, "epsilon": 0.1}, "Adam", {"betas": (0.5, 0.999), "eps": 0.1}),
    (AdamW, {}, "AdamW", {}),
]


def objective(w, b):
    return ((w @ b - 1) ** 2).sum() + (b**4).sum() / 50


def model(dtype="float64"):
    with fl.Program() as program:
        loss = objective(*(fl.parameter(name, value=a.astype(dtype)) for name, a in START.items()))
        return program, loss, fl.data("rate", ())


@pytest.mark.parametrize("extras", [{}, {"weight_decay": 0.3, "clip_value": 20, "clip_norm": 25}])
@pytest.mark.parametrize(("kind", "settings", "peer", "its_settings"), PEERS)
def test_steps_match_pytorch_under_a_fed_rate(torch, kind, settings, peer, its_settings, extras):
    program, loss, rate = model()
    update = kind(rate, **settings, **extras).minimize(loss)
    weights = [torch.tensor(array, requires_grad=True) for array in START.values()]
    decay = {"weight_decay": extras["weight_decay"]} if extras else {}
    optimizer = getattr(torch.optim, peer)(weights, **its_settings, **decay)
    for step in range(8):
        optimizer.param_groups[0]["lr"] = fed = 2.0 ** -(6 + step // 3)
        optimizer.zero_grad()
        (theirs := objective(*weights)).backward()
        if extras:
            torch.nn.utils.clip_grad_value_(weights, 20)
            torch.nn.utils.clip_grad_norm_(weights, 25)  # it adds 1e-6 to the norm
        optimizer.step()
        (ours,) = run(program, {"rate": fed}, [update])
        assert_allclose(ours, theirs.item(), rtol=1e-6 if extras else 1e-11)


@pytest.mark.parametrize("kind", [SGD, Momentum, Adagrad, RMSProp, Adam, AdamW])
def test_float32_follows_float64_and_repeating_minimize_adds_nothing(kind):
    ends = []
    for dtype in ("float32", "float64"):
        program, loss, _ = model(dtype)
        update, listing = kind(0.01).minimize(loss), str(program)
        assert kind(0.01).minimize(loss) is update and str(program) == listing
        for _ in range(5):
            run(program, {}, [update])
        ends.append(program.var("w").value)
        assert ends[-1].dtype == dtype
    assert_allclose(*ends, rtol=1e-5)


def test_only_listed_parameters_move():
    program, loss, _ = model()
    run(program, {}, [AdamW(0.1).minimize(loss, ["b"])])
    assert (program.var("w").value == START["w"]).all()
    assert (program.var("b").value != START["b"]).all()


def test_clipping_survives_gradients_whose_squares_overflow():
    with fl.Program() as program:
        w = fl.parameter("w", 2, value=0)
        update = SGD(1, clip_norm=5).minimize(fl.sum(w * np.array([3e30, 4e30])))
    run(program, {}, [update])
    assert_allclose(w.value, [-3, -4], rtol=1e-6)


def test_minimize_inside_a_step_is_refused():
    program, loss, _ = model()
    with program, pytest.raises(fl.Error, match="inside a step"):
        fl.recurrent(lambda _, h: (SGD(0.1).minimize(loss), h), fl.arange(2), 0.0)


def test_numpy_scalars_are_settings_like_any_other(tmp_path):
    program, loss, _ = model()
    update = Adam(np.float32(0.5), clip_norm=np.int64(2)).minimize(loss)
    assert Adam(0.5, clip_norm=2).minimize(loss) is update
    fl.save(program, tmp_path / "model")
