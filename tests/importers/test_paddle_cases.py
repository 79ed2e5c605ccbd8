"""Programs, weights and results that real Paddle wrote."""

import json
from pathlib import Path

import numpy as np
import pytest

import fluidnb as fl

DATA = Path(__file__).parents[1] / "data" / "paddle"
CASES = json.loads((DATA / "cases.json").read_text())
NATIVE = ("dynamic_rnn", "double_grad")


def values(name, kind):
    with np.load(DATA / name / "values.npz") as saved:
        return {key.partition("/")[2]: saved[key] for key in saved if key.split("/")[0] == kind}


def imported(name, model="forward.pdmodel"):
    program = fl.from_paddle(DATA / name / model, DATA / name / "params.pdiparams")
    for stopped in CASES[name].get("stop_gradient_vars", ()):
        program.var(stopped).stop_gradient = True
    return program


def assert_close(found, expected):
    tolerance = 1e-9 if expected.dtype == np.float64 else 1e-5
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)


def assert_gradients(name, loss, feed):
    expected = values(name, "grad")
    pairs = {p.name: g for p, g in fl.append_backward(loss)}
    assert pairs.keys() - expected.keys() <= {*CASES[name].get("params_without_grad", ())}
    for parameter, gradient in pairs.items():
        if gradient is None:  # for floor, ceil and round, Paddle writes zeros
            assert not np.any(expected.get(parameter, 0))
        else:
            assert_close(fl.Executor().run(loss.program, feed, [gradient])[0], expected[parameter])
    assert expected.keys() <= pairs.keys()


@pytest.mark.parametrize("name", [name for name in CASES if name not in NATIVE])
def test_results_match_paddles(name, tmp_path):
    program, feed, expected = imported(name), values(name, "feed"), values(name, "fetch")
    for weight, array in values(name, "param").items():
        assert np.array_equal(program.var(weight).value, array)
    if loss := CASES[name].get("loss"):
        expected[loss] = values(name, "loss")[""]
        assert_gradients(name, program.var(loss), feed)
    fl.save(program, tmp_path / "saved")
    for each in (program, fl.load(tmp_path / "saved")):
        found = fl.Executor().run(each, feed, [*expected])
        for result, array in zip(found, expected.values(), strict=True):
            assert_close(result, array)
    assert "<svg" in program.to_svg()


def test_an_update_moves_the_running_statistics_as_paddle_does():
    program = imported("norm_net")
    update = fl.optimizer.SGD(0.1).minimize(program.var(CASES["norm_net"]["loss"]))
    fl.Executor().run(program, values("norm_net", "feed"), [update])
    after = values("norm_net", "after")
    assert len(after) == 2
    for name, array in after.items():
        assert_close(program.var(name).value, array)


def test_the_debugger_applies_to_an_imported_loop():
    program, feed = imported("static_rnn_lstm"), values("static_rnn_lstm", "feed")
    workbench = fl.debug(program.var("mean_0.tmp_0"), feed)
    assert workbench.report.ok and workbench.stepper is not None
    assert workbench.trace.grad("static_rnn_0@mem_0").shape == feed["target"].shape


def test_the_other_branch_and_another_batch_size():
    program, p = imported("cond_true"), values("cond_true", "param")
    x = np.linspace(-1, 1, 21).reshape(7, 3)
    trace = fl.trace(program.var("mean_0.tmp_0"), {"x": x, "gate": [-1.0]})
    y = 1 / (1 + np.exp(-(x @ p["fc0.w"] + p["fc0.b"]) @ p["w_false"]))
    assert trace.loss == pytest.approx(np.mean(y**2), abs=1e-12)
    assert trace.grad("w_false").all() and not trace.grad("w_true").any()


def test_paddles_own_backward_pass_gives_way_to_ours():
    program = imported("fit_a_line", "backward.pdmodel")
    assert_gradients("fit_a_line", program.var("mean_0.tmp_0"), values("fit_a_line", "feed"))


def native_parameters(name):
    return {key: fl.parameter(key, value=array) for key, array in values(name, "param").items()}


def test_dynamic_rnn_rebuilt_with_lengths():
    packed, lengths = values("dynamic_rnn", "feed"), np.diff(CASES["dynamic_rnn"]["lod"]["x"][0])
    real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full((*real.shape, 3), np.nan)
    padded[real] = packed["x"]
    with fl.Program():
        p = native_parameters("dynamic_rnn")
        x = fl.data("x", ("time", 3, 3), "float64")

        def step(x_t, h):
            h = fl.tanh(x_t @ p["w_in"] @ p["W"] + h @ p["U"] + p["b"])
            return h, h

        states, _ = fl.recurrent(step, x, fl.zeros((3, 4)), lengths)
        rows = states[np.nonzero(real)[::-1]]
        loss = fl.mean((rows - packed["target"]) ** 2)
    feed = {"x": padded.swapaxes(0, 1)}
    found = fl.Executor().run(loss.program, feed, [rows, loss])
    assert_close(found[0], *values("dynamic_rnn", "fetch").values())
    assert_close(found[1], values("dynamic_rnn", "loss")[""].reshape(()))
    assert_gradients("dynamic_rnn", loss, feed)


def test_double_grad_rebuilt_with_gradients():
    with fl.Program():
        p = native_parameters("double_grad")
        x = fl.data("x", ("batch", 3), "float64")
        (slope,) = fl.gradients(fl.sum(fl.tanh(x @ p["fc0.w"] + p["fc0.b"]) @ p["w1"]), [x])
        loss = fl.mean((fl.norm(slope, axis=1) - 1) ** 2)
    feed = values("double_grad", "feed")
    found = fl.Executor().run(loss.program, feed, [slope, loss])
    assert_close(found[0], values("double_grad", "fetch")["x@GRAD"])
    assert_close(found[1], values("double_grad", "loss")[""])
    assert_gradients("double_grad", loss, feed)


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("dynamic_rnn", ["lod_rank_table", "read_from_array (3 uses)", "shrink_rnn_memory"]),
        ("double_grad", ["matmul_v2_grad (2 uses)", "tanh_grad", "elementwise_add_grad"]),
    ],
)
def test_unknown_ops_draw_and_running_lists_them_all(name, listed):
    program = imported(name)
    fl.append_backward(program.var("mean_0.tmp_0"))
    assert listed[0].split()[0] in program.to_svg()
    with pytest.raises(fl.RunError, match="not supported") as caught:
        fl.Executor().run(program, values(name, "feed"), ["mean_0.tmp_0"])
    assert all(text in str(caught.value) for text in listed), caught.value
