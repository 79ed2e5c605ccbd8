import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fluidnb as fl
from fluidnb import initializers, layers
from tests.ops.cases import run

numbers = np.random.default_rng(0).normal


def assert_same_gradients(torch, program, feed, outputs, theirs, pairs):
    """`pairs` maps our variables' names to their tensors, of which matrices may be transposed."""
    upstream = [numbers(size=y.shape) for y in theirs]
    total = sum(
        fl.sum(y.ravel() * fl.reshape(fl.data(f"u{i}", u.size, "float64"), y.size))
        for i, (y, u) in enumerate(zip(outputs, upstream, strict=True))
    )
    feed = feed | {f"u{i}": u.ravel() for i, u in enumerate(upstream)}
    values = run(program, feed, [*outputs, *fl.gradients(total, [*pairs])])
    gradients = torch.autograd.grad(theirs, [*pairs.values()], [*map(torch.tensor, upstream)])
    for name, value, wanted in zip([*outputs, *pairs], values, [*theirs, *gradients], strict=True):
        wanted = wanted.detach().numpy()
        assert_allclose(value, wanted.T if "weight" in str(name) else wanted, atol=1e-10)


@pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])
@pytest.mark.parametrize(
    ("depth", "bidirectional", "lengths"), [(1, False, None), (2, True, None), (2, True, [2, 5, 1])]
)
def test_recurrent_layers_match_pytorch(torch, kind, depth, bidirectional, lengths):
    count = depth * (1 + bidirectional)
    feed = {"x": numbers(size=(5, 3, 2))}
    feed |= {name: numbers(size=(count, 3, 4)) for name in ("h", "c")[: 1 + (kind == "lstm")]}
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in feed.items()}
    x, *start = tensors.values()
    module = getattr(torch.nn, kind.upper())(2, 4, depth, bidirectional=bidirectional).double()
    with fl.Program() as program:
        states = [fl.data(name, (count, "batch", 4), "float64") for name in [*feed][1:]]
        outputs, final = getattr(layers, kind)(
            fl.data("x", ("time", "batch", 2), "float64"),
            4,
            lengths=lengths and fl.data("lengths", "batch", "int64"),
            initial_state=states if kind == "lstm" else states[0],
            layers=depth,
            bidirectional=bidirectional,
            name="cell",
        )
        parts = {"weight_ih": "input_weight", "weight_hh": "state_weight", "bias_ih": "bias"}
        for name, weight in module.named_parameters():
            part, place = name.split("_l")
            ours = f"cell/layer{place}/{parts.get(part, 'state_bias')}"
            if ours in program.variables:
                tensors[ours] = weight
            weight.data = (
                torch.tensor(program.var(ours).value.T) if ours in tensors else 0 * weight.data
            )
        if lengths:
            x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            feed["x"][np.arange(5)[:, None] >= lengths] = np.nan
            feed["lengths"] = lengths
        y, last = module(x, tuple(start) if kind == "lstm" else start[0])
        y = torch.nn.utils.rnn.pad_packed_sequence(y)[0] if lengths else y
        ours, theirs = (
            ([outputs, *final], [y, *last]) if kind == "lstm" else ([outputs, final], [y, last])
        )
        assert_same_gradients(torch, program, feed, ours, theirs, tensors)


@pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])
def test_a_row_of_length_zero_gives_zeros_and_no_gradient(kind):
    with fl.Program() as program:
        x = fl.data("x", ("time", "batch", 2))
        y, _ = getattr(layers, kind)(
            x, 3, lengths=fl.data("n", "batch", "int64"), bidirectional=True
        )
        fetches = [y, *fl.gradients(fl.sum(y * y), [x, *program.parameters])]
    x = numbers(size=(4, 2, 2))
    x[:, 0] = np.nan
    y, dx, *rest = run(program, {"x": x, "n": [0, 3]}, fetches)
    assert not y[:, 0].any() and not dx[:, 0].any()
    for gradient, alone in zip(
        rest, run(program, {"x": x[:, 1:], "n": [3]}, fetches)[2:], strict=True
    ):
        assert_allclose(gradient, alone, atol=1e-6)


def test_multi_head_attention_matches_pytorch(torch):
    feed = {"x": numbers(size=(2, 3, 6)), "memory": numbers(size=(2, 4, 6))}
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in feed.items()}
    real = np.arange(4) < [[2], [4]]
    with fl.Program() as program:
        x, memory = (fl.data(name, array.shape, "float64") for name, array in feed.items())
        y = layers.multi_head_attention(x, 2, memory=memory, mask=real[:, None], name="a")
        weight = {
            n: program.var(f"a/{n}/weight").value.T for n in ("query", "key", "value", "output")
        }
        module = torch.nn.MultiheadAttention(6, 2, batch_first=True).double()
        module.out_proj.weight.data = torch.tensor(weight.pop("output"))
        module.in_proj_weight.data = torch.tensor(np.concatenate([*weight.values()]))
        theirs, _ = module(tensors["x"], tensors["memory"], tensors["memory"], torch.tensor(~real))
        tensors["a/output/weight"] = module.out_proj.weight
        assert_same_gradients(torch, program, feed, [y], [theirs], tensors)


def test_layer_norm_spans_the_axes_it_is_given():
    with fl.Program() as program:
        y = layers.layer_norm(fl.data("x", ("batch", 3, "time", 2)), axis=(1, 3), name="norm")
    assert program.var("norm/scale").shape == (3, 1, 2)
    (y,) = run(program, {"x": numbers(5, 3, (2, 3, 4, 2))}, [y])
    assert_allclose([y.mean((1, 3)) + 1, y.std((1, 3))], 1, atol=1e-4)


def test_batch_norm_follows_pytorch_through_training_and_inference(torch):
    module = torch.nn.BatchNorm2d(2, momentum=0.2).double()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    with fl.Program() as program:
        y = layers.batch_norm(fl.data("x", ("batch", 2, 3, 3), "float64"), momentum=0.8)
        update = fl.optimizer.SGD(0.1).minimize(fl.mean(fl.exp(y)))
    for _ in range(3):
        x = numbers(2, 3, (4, 2, 3, 3))
        run(program, {"x": x}, [update])
        optimizer.zero_grad()
        module(torch.tensor(x)).exp().mean().backward()
        optimizer.step()
    assert_allclose(run(program, {"x": x}, [y])[0], module.eval()(torch.tensor(x)).detach())


def running_mean(wrap):
    """A program whose batch norm has momentum 0.5, inside whatever `wrap` builds."""
    with fl.Program() as program:
        x = fl.data("x", ("time", 2, 1))
        loss = fl.sum(wrap(lambda x_t: layers.batch_norm(x_t, momentum=0.5, name="norm"), x) ** 3)
    feed = {"x": [[[3], [5]], [[7], [9]]]}  # the steps' means are 4 and 8
    return program, loss, feed


def in_loop(norm, x):
    return fl.recurrent(lambda x_t, h: (norm(x_t), h), x, fl.zeros(()))[0]


def in_branch(norm, x):
    return fl.cond(x.sum() > 0, lambda: norm(x[0]), lambda: norm(x[1]))


@pytest.mark.parametrize(
    ("wrap", "mean"),
    [
        (lambda norm, x: norm(x[0]), 2),
        (lambda norm, x: norm(x[0]) + norm(x[1]), 5),
        (in_loop, 5),
        (in_branch, 2),
        (lambda norm, x: in_loop(lambda x_t: in_loop(norm, x_t[None]), x), 5),
    ],
)
def test_running_statistics_move_only_on_an_update_and_once_per_use(wrap, mean):
    program, loss, feed = running_mean(wrap)
    gradients = [gradient for _, gradient in fl.append_backward(loss)]
    update = fl.optimizer.SGD(0.1).minimize(loss)
    for fetches, training in (([loss], None), ([loss], True), (gradients, None), ([update], False)):
        run(program, feed, fetches, training)
        assert program.var("norm/mean").value == 0
    run(program, feed, [update, *gradients])
    assert program.var("norm/mean").value == mean


def test_a_name_shares_weights_and_no_name_never_does():
    with fl.Program() as program:
        x = fl.data("x", ("batch", 2))
    for name in ("shared", "shared", "fc_1", None, None):  # outside the `with`, too
        layers.fc(x, 2, bias=False, name=name)
    with program, fl.name_scope("block"):
        y = layers.fc(x, 2, "tanh", bias=False, name="shared")
    stems = ["shared", "fc_1", "fc_0", "fc_2", "block/shared"]
    assert [v.name for v in program.parameters] == [f"{stem}/weight" for stem in stems]
    assert y.op.scope == ("block", "shared")
    with pytest.raises(fl.Error, match="already declared"):
        layers.fc(x, 3, name="shared")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_parameters_take_the_inputs_dtype(dtype):
    with fl.Program() as program:
        fl.data("wide", (), "float64")
        x = layers.batch_norm(layers.conv2d(fl.data("x", ("batch", 1, 4, 4), dtype), 2, 3))
        x = layers.multi_head_attention(layers.layer_norm(x.reshape("batch", 2, 4)), 2)
        y = layers.fc(layers.lstm(layers.gru(x, 3)[0], 3)[0], 1)
    assert {str(v.dtype) for v in (y, *program.parameters)} == {dtype}


def test_gates_have_names():
    with fl.Program() as program:
        layers.lstm(layers.gru(fl.data("x", ("time", "batch", 2)), 3)[0], 3)
    for name in ("input_gate", "forget_gate", "output_gate", "candidate", "cell", "hidden"):
        assert program.var(f"lstm_0/layer0/{name}").label == name
    assert program.var("gru_0/layer0/reset_gate").op.type == "sigmoid"


def first_value(initializer, shape, seed=0):
    with fl.Program(seed):
        return fl.parameter("w", shape, "float64", initializer=initializer).value


@pytest.mark.parametrize(
    ("initializer", "shape", "variance"),
    [
        (initializers.glorot_uniform, (100, 300), 2 / 400),
        (initializers.glorot_normal, (60, 40, 3, 3), 2 / 900),
        (initializers.he_uniform, (100, 300), 2 / 100),
        (initializers.he_normal, (60, 40, 3, 3), 2 / 360),
        (initializers.normal(3), (100, 300), 9),
        (initializers.uniform(-3, 3), (100, 300), 3),
        (initializers.orthogonal, (100, 300), 1 / 300),
    ],
)
def test_initializers_are_seeded_and_have_their_variance(initializer, shape, variance):
    value = first_value(initializer, shape)
    assert np.mean(value**2) == pytest.approx(variance, rel=0.04)
    assert_array_equal(value, first_value(initializer, shape))
    assert (value != first_value(initializer, shape, seed=1)).all()


def test_orthogonal_matrices_are_orthogonal():
    tall, wide = (first_value(initializers.orthogonal, shape) for shape in ((5, 3), (3, 5)))
    assert_allclose([tall.T @ tall, wide @ wide.T], [np.eye(3)] * 2, atol=1e-12)


@pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])
def test_a_cell_in_a_step_of_ones_own_is_the_layer(kind):
    with fl.Program() as program:
        x, zeros = fl.data("x", ("time", "batch", 3)), fl.zeros(("batch", 4))
        expected, _ = getattr(fl.layers, kind)(x, 4, name="layer")
        count = len(program.parameters)

        def step(x_t, state):
            with fl.name_scope("layer"):
                state = getattr(fl.layers, f"{kind}_cell")(x_t, state, name="layer0")
            return state[0] if kind == "lstm" else state, state

        found, _ = fl.recurrent(step, x, (zeros, zeros) if kind == "lstm" else zeros)
    feed = {"x": np.random.default_rng(0).normal(size=(5, 2, 3))}
    assert len(program.parameters) == count
    np.testing.assert_allclose(*fl.Executor().run(program, feed, [found, expected]), rtol=1e-6)
