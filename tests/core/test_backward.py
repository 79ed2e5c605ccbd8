"""Backward generation: the exact ops and their wiring, in the scenarios that Fluid tested."""

import numpy as np
import pytest

import fluidnb as fl
from tests.core.support import (
    assert_gradients,
    backward_ops,
    normal,
    refused,
    run,
    snapshot,
    wiring,
)

SEED = "fill_constant( -> loss@GRAD)"


def scalars(names):
    return [fl.parameter(name, value=np.float64(i + 2)) for i, name in enumerate(names.split())]


def generated(loss, **options):
    fl.append_backward(loss.named("loss"), **options)
    return wiring(backward_ops(loss.program))


def fc(x, n, bias=True):
    h = (x @ fl.parameter(f"w{n}", (2, 2))).named(f"m{n}")
    if bias:
        h = (h + fl.parameter(f"b{n}", (1, 2))).named(f"a{n}")
    return fl.sigmoid(h).named(f"h{n}")


def two_output_op():
    @fl.op
    def mix(xp, a, b):
        return a + b, a * b

    @mix.gradient
    def _(dy, y, a, b):
        return dy[0] + dy[1] * b, dy[0] + dy[1] * a

    return mix


def test_one_op_becomes_three(program):
    (w,) = scalars("w")
    loss = fl.tanh(w).named("loss")
    ((parameter, gradient),) = fl.append_backward(loss)
    forward, seed, grad_op = program.blocks[0].ops
    assert wiring([forward, seed, grad_op]) == [
        "tanh(w -> loss)",
        SEED,
        "tanh_grad(loss@GRAD, loss -> w@GRAD)",
    ]
    assert parameter is w and gradient is program.var("w@GRAD") and gradient.op is grad_op
    assert gradient.type == w.type
    assert grad_op.forward is forward and grad_op.source == forward.source
    assert forward.forward is None
    assert run(seed.outputs[0]) == 1


def test_chain_of_three_ops_becomes_seven():
    with fl.Program() as chain:
        x, b, w, c = scalars("x b w c")
        loss = ((x + b).named("s") * w).named("m") + c
    assert generated(loss) == [
        SEED,
        "add_grad(loss@GRAD -> m@GRAD, c@GRAD)",
        "multiply_grad(m@GRAD, s, w -> s@GRAD, w@GRAD)",
        "add_grad(s@GRAD -> x@GRAD, b@GRAD)",
    ]
    ops = chain.blocks[0].ops
    assert len(ops) == 7
    assert [ops.index(g.op) for _, g in fl.append_backward(loss)] == [6, 6, 5, 4]
    assert {name for name in chain.blocks[0].vars if "@" in name} == {
        f"{name}@GRAD" for name in ("loss", "m", "s", "x", "b", "w", "c")
    }


def test_linear_regression(program):
    x, label = fl.data("x", ("batch", 13)), fl.data("label", ("batch", 1))
    m = (x @ fl.parameter("w", (13, 1))).named("m")
    error = ((m + fl.parameter("b", (1,))).named("y") - label).named("e")
    assert generated(fl.mean(fl.square(error).named("s"))) == [
        SEED,
        "mean_grad(loss@GRAD -> s@GRAD)",
        "square_grad(s@GRAD, e -> e@GRAD)",
        "subtract_grad(e@GRAD -> y@GRAD)",
        "add_grad(y@GRAD -> m@GRAD, b@GRAD@BROADCAST)",
        "unbroadcast(b@GRAD@BROADCAST -> b@GRAD)",
        "matmul_grad(m@GRAD, x -> w@GRAD)",
    ]


def test_shared_weight(program):
    x, w = fl.data("x", ("batch", 2)), fl.parameter("w", (2, 2))
    b = fl.tanh((x @ w).named("a")).named("b")
    e = fl.tanh((b @ w).named("c")).named("e")
    f = (e @ w).named("f")
    assert generated(fl.mean((f * f).named("g"))) == [
        SEED,
        "mean_grad(loss@GRAD -> g@GRAD)",
        "multiply_grad(g@GRAD, f, f -> f@GRAD@RENAME@0, f@GRAD@RENAME@1)",
        "sum(f@GRAD@RENAME@0, f@GRAD@RENAME@1 -> f@GRAD)",
        "matmul_grad(f@GRAD, e, w -> e@GRAD, w@GRAD@RENAME@0)",
        "tanh_grad(e@GRAD, e -> c@GRAD)",
        "matmul_grad(c@GRAD, b, w -> b@GRAD, w@GRAD@RENAME@1)",
        "tanh_grad(b@GRAD, b -> a@GRAD)",
        "matmul_grad(a@GRAD, x -> w@GRAD@RENAME@2)",
        "sum(w@GRAD@RENAME@0, w@GRAD@RENAME@1, w@GRAD@RENAME@2 -> w@GRAD)",
    ]


def test_unused_output_gets_zeros(program):
    m = (fl.data("x", (1, 2)) @ fl.parameter("w", (2, 3))).named("m")
    h = (m + fl.parameter("bias", (1, 3))).named("h")
    a, _, b = (v.named(name) for v, name in zip(fl.split(h, 3, axis=1), "aub", strict=True))
    assert generated(fl.mean((fl.tanh(a).named("t") * b).named("p"))) == [
        SEED,
        "mean_grad(loss@GRAD -> p@GRAD)",
        "multiply_grad(p@GRAD, t, b -> t@GRAD, b@GRAD)",
        "tanh_grad(t@GRAD, t -> a@GRAD)",
        "fill_zeros_like( -> u@ZERO)",
        "split_grad(a@GRAD, u@ZERO, b@GRAD -> h@GRAD)",
        "add_grad(h@GRAD -> m@GRAD, bias@GRAD)",
        "matmul_grad(m@GRAD, x -> w@GRAD)",
    ]


@pytest.mark.parametrize(
    ("op", "stopped", "expected"),
    [
        (fl.add, ["a"], [SEED, "add_grad(loss@GRAD -> b@GRAD)"]),
        (fl.multiply, ["a"], [SEED, "multiply_grad(loss@GRAD, a -> b@GRAD)"]),
        (fl.subtract, ["b"], [SEED, "subtract_grad(loss@GRAD -> a@GRAD)"]),
        (fl.add, ["a", "b"], []),
        (fl.add, ["loss"], []),
    ],
)
def test_stopped_operands_of_one_op(program, op, stopped, expected):
    assert generated(op(*scalars("a b")), no_grad_set=stopped) == expected


@pytest.mark.parametrize(("stopped", "inside"), [([], ["negative"]), (["b"], [])])
def test_a_grad_op_computes_only_the_wanted_gradients(program, stopped, inside):
    generated(fl.subtract(*scalars("a b")), no_grad_set=stopped)
    assert [op.type for op in backward_ops(program)[1].body.block.ops] == inside


def test_fc_with_bias(program):
    assert generated(fl.mean(fc(fl.data("x", (1, 2)), 1)))[2:] == [
        "sigmoid_grad(h1@GRAD, h1 -> a1@GRAD)",
        "add_grad(a1@GRAD -> m1@GRAD, b1@GRAD)",
        "matmul_grad(m1@GRAD, x -> w1@GRAD)",
    ]


def test_fc_without_bias(program):
    assert generated(fl.mean(fc(fl.data("x", (1, 2)), 1, bias=False)))[2:] == [
        "sigmoid_grad(h1@GRAD, h1 -> m1@GRAD)",
        "matmul_grad(m1@GRAD, x -> w1@GRAD)",
    ]


def test_two_stacked_fc_leave_the_input_out(program):
    assert generated(fl.mean(fc(fc(fl.data("x", (1, 2)), 1), 2)))[2:] == [
        "sigmoid_grad(h2@GRAD, h2 -> a2@GRAD)",
        "add_grad(a2@GRAD -> m2@GRAD, b2@GRAD)",
        "matmul_grad(m2@GRAD, h1, w2 -> h1@GRAD, w2@GRAD)",
        "sigmoid_grad(h1@GRAD, h1 -> a1@GRAD)",
        "add_grad(a1@GRAD -> m1@GRAD, b1@GRAD)",
        "matmul_grad(m1@GRAD, x -> w1@GRAD)",
    ]


def test_one_weight_in_two_chained_products(program):
    w = fl.parameter("w", (1, 1))
    assert generated((fl.data("x", (1, 1)) @ w).named("h") @ w) == [
        SEED,
        "matmul_grad(loss@GRAD, h, w -> h@GRAD, w@GRAD@RENAME@0)",
        "matmul_grad(h@GRAD, x -> w@GRAD@RENAME@1)",
        "sum(w@GRAD@RENAME@0, w@GRAD@RENAME@1 -> w@GRAD)",
    ]


def test_stopped_output_of_a_two_output_op(program):
    y, z = two_output_op()(*scalars("a b"))
    assert generated(y.named("y") + z.named("z"), no_grad_set=["z"]) == [
        SEED,
        "add_grad(loss@GRAD -> y@GRAD)",
        "fill_zeros_like( -> z@ZERO)",
        "mix_grad(y@GRAD, z@ZERO, a, b -> a@GRAD, b@GRAD)",
    ]


def test_stopped_middle_layer_leaves_only_the_last(program):
    loss = fl.mean(fc(fc(fc(fl.data("x", (1, 2)), 1), 2), 3))
    assert generated(loss, no_grad_set=["m2", "a2", "h2"])[2:] == [
        "sigmoid_grad(h3@GRAD, h3 -> a3@GRAD)",
        "add_grad(a3@GRAD -> m3@GRAD, b3@GRAD)",
        "matmul_grad(m3@GRAD, h2 -> w3@GRAD)",
    ]


def test_default_attributes_reach_the_grad_op(program):
    y = fl.softmax(fl.parameter("w", (3,)))
    generated(y[0])
    grad_op = backward_ops(program)[-1]
    assert (grad_op.type, grad_op.attrs) == ("softmax_grad", {"axis": -1})


def test_stopped_branch_vanishes(program):
    a, b, c, d, e = scalars("a b c d e")
    left = ((a + b).named("s") * c).named("left")
    assert generated(left * (d + e).named("right"), no_grad_set=["left"]) == [
        SEED,
        "multiply_grad(loss@GRAD, left -> right@GRAD)",
        "add_grad(right@GRAD -> d@GRAD, e@GRAD)",
    ]
    assert len(program.blocks[0].ops) == 7


def test_stopped_link_between_two_output_ops(program):
    mix = two_output_op()
    y, z = mix(*scalars("a b"))
    loss, other = mix(y.named("y"), z.named("z"))
    other.named("other")
    assert generated(loss, no_grad_set=["z"]) == [
        SEED,
        "fill_zeros_like( -> other@ZERO)",
        "mix_grad(loss@GRAD, other@ZERO, z -> y@GRAD)",
        "fill_zeros_like( -> z@ZERO)",
        "mix_grad(y@GRAD, z@ZERO, a, b -> a@GRAD, b@GRAD)",
    ]


def test_sum_comes_before_the_producers_grad_op(program):
    h = fl.exp(*scalars("w")).named("h")
    assert generated(fl.tanh(h).named("t") + h) == [
        SEED,
        "add_grad(loss@GRAD -> t@GRAD, h@GRAD@RENAME@0)",
        "tanh_grad(t@GRAD, t -> h@GRAD@RENAME@1)",
        "sum(h@GRAD@RENAME@0, h@GRAD@RENAME@1 -> h@GRAD)",
        "exp_grad(h@GRAD, h -> w@GRAD)",
    ]


def test_a_dead_use_does_not_cut_a_live_one(program):
    (w,) = scalars("w")
    h = fl.exp(w).named("h")
    fl.sin(h)
    stopped = fl.cos(h)
    stopped.stop_gradient = True
    assert generated(h * stopped.named("c")) == [
        SEED,
        "multiply_grad(loss@GRAD, c -> h@GRAD)",
        "exp_grad(h@GRAD, h -> w@GRAD)",
    ]


def test_parameter_list_prunes_the_ops(program):
    a, b = scalars("a b")
    loss = fl.exp(a).named("e") * b
    assert generated(loss, parameter_list=[b]) == [SEED, "multiply_grad(loss@GRAD, e -> b@GRAD)"]
    assert [(p.name, g.name) for p, g in program.append_backward("loss", ["b"])] == [
        ("b", "b@GRAD")
    ]


def test_no_grad_set_adds_to_the_flags(program):
    a, b, c = scalars("a b c")
    a.stop_gradient = True
    pairs = fl.append_backward(a * b * c, no_grad_set={b})
    assert [g is None for _, g in pairs] == [True, True, False]
    assert run(pairs[2][1]) == 6


def test_the_log_explains_every_op(program):
    w, b = fl.parameter("w", (2, 2)), fl.parameter("b", (2,))
    unused = fl.exp(w)
    first, _ = fl.split(w * w + b, 2)
    generated(first.sum())
    (record,) = program.passes
    assert [op for entry in record.log for op in entry.added] == backward_ops(program)
    assert [entry.kind for entry in record.log] == [
        *("seed", "rule", "zeros", "rule", "rule", "unbroadcast", "rule", "sum", "skip"),
    ]
    assert record.log[-1].op is unused.op
    assert all(entry.reason.endswith(".") for entry in record.log)


@pytest.mark.parametrize(
    ("cut", "reason"),
    [
        (fl.stop_gradient, "`stop_gradient` passes no gradient"),
        (fl.floor, "`floor` passes no gradient"),
        (lambda h: (h > 0) * 1.0, "bool from `greater`"),
        (lambda h: h.astype("int32") * 1.0, "int32 from `cast`"),
        (lambda h: 1.0, "is not computed from it"),
    ],
)
def test_an_unreachable_parameter(program, cut, reason):
    w, other = scalars("w other")
    loss = cut(fl.exp(w)) * other
    with refused("`w` has no gradient", reason, leaving=program):
        fl.append_backward(loss, [w])
    with refused(reason, leaving=program):
        fl.gradients(loss, [other, w])
    assert dict(fl.append_backward(loss))[w] is None


def test_a_cut_by_a_stop_names_the_variable(program):
    (w,) = scalars("w")
    hidden = fl.exp(w)
    loss = fl.sin(hidden)
    with refused("`hidden` is in no_grad_set", "fl.exp(w)"):
        fl.append_backward(loss, ["w"], [hidden])
    hidden.stop_gradient = True
    with refused("`hidden` has stop_gradient set"):
        fl.append_backward(loss, ["w"])


def test_bad_arguments(program):
    weight = fl.parameter("weight", (3,))
    loss, whole = weight.sum(), fl.argmax(weight)
    with fl.Program():
        foreign = fl.parameter("foreign", ())
    with refused("`weight`", "float32[3]", "fl.mean", leaving=program):
        fl.append_backward(weight)
    with refused("int64", leaving=program):
        fl.append_backward(whole)
    with refused("got float", leaving=program):
        fl.append_backward(1.0)
    with refused("`wieght`", "parameter_list", "Did you mean `weight`?", leaving=program):
        fl.append_backward(loss, ["wieght"])
    with refused("`nothing`", "no_grad_set", leaving=program):
        fl.append_backward(loss, no_grad_set=["nothing"])
    with refused("`foreign`", "another program", leaving=program):
        fl.gradients(loss, [foreign])
    with refused("list of variables", leaving=program):
        fl.append_backward(loss, 3)


def test_a_loss_of_one_element_may_have_axes(program):
    w = fl.parameter("w", value=[[3.0]])
    assert run(fl.gradients(w * w, [w])[0]).tolist() == [[6]]
    assert run(fl.gradients(w, [w])[0]).tolist() == [[1]]


def test_a_second_call_adds_nothing(program):
    a, b = scalars("a b")
    loss = fl.tanh(a * b)
    first = fl.append_backward(loss)
    before = snapshot(program)
    assert fl.append_backward(loss) == first
    assert fl.append_backward(loss, [b]) == first[1:]
    assert fl.gradients(loss, [a])[0] is first[0][1]
    assert snapshot(program) == before


def test_other_stops_give_another_pass(program):
    (w,) = scalars("w")
    h = w * 3
    loss = h * w
    ((_, whole),) = fl.append_backward(loss)
    ((_, partial),) = fl.append_backward(loss, no_grad_set=[h])
    h.stop_gradient = True
    assert fl.append_backward(loss)[0][1] is partial
    assert run([whole, partial]) == [12, 6]


def test_two_losses_in_one_program(program):
    (w,) = scalars("w")
    h = w * w
    first, second = (fl.append_backward(loss)[0][1] for loss in (h * 5, h * h))
    assert run([first, second]) == [20, 32]


def test_gradients_ignores_the_flag_of_a_requested_variable(program):
    x = fl.data("x", ("batch",))
    h = x * 2
    h.stop_gradient = True
    dx, dh = fl.gradients((h * h).sum(), [x, h])
    assert [a.tolist() for a in run([dx, dh], {"x": [1, 2]})] == [[8, 16], [4, 8]]
    assert x.stop_gradient and h.stop_gradient


def test_data_with_its_flag_cleared_gets_a_gradient(program):
    x = fl.data("x", (2,))
    x.stop_gradient = False
    assert fl.append_backward((x * x).sum()) == []
    assert run(program.var("x@GRAD"), {"x": [1, 2]}).tolist() == [2, 4]


def test_any_order_comes_from_one_rule(program):
    x = fl.data("x", (), "float64")
    derivatives = [fl.sin(x)]
    for _ in range(5):
        derivatives += fl.gradients(derivatives[-1], [x])
    s, c = np.sin(0.3), np.cos(0.3)
    np.testing.assert_allclose(run(derivatives, {"x": 0.3}), [s, c, -s, -c, s, c])
    assert {"sin_grad", "sin_grad_grad", "sin_grad_grad_grad"} <= {
        op.type for op in backward_ops(program)
    }


@pytest.mark.parametrize("batch", [0, 1, 3])
@pytest.mark.parametrize("shape", [(), (1,), (2,), (1, 1), (1, 2), (4, 1, 2), (4, 1, 1)])
def test_broadcast_axes_are_summed(program, batch, shape):
    x, w = fl.data("x", ("batch", 2), "float64"), fl.parameter("w", shape, "float64")
    assert_gradients(fl.sin(x * w + w).sum(), {"x": normal(batch, 2)}, order=2, inputs=[x])


def test_mixed_precision_gives_each_variable_its_own_dtype(program):
    a, b = fl.parameter("a", value=2.0), fl.parameter("b", value=np.float64(3))
    found = run([g for _, g in fl.append_backward(a * b)])
    assert [(g.item(), g.dtype.name) for g in found] == [(3, "float32"), (2, "float64")]


def test_a_long_chain_meets_no_recursion_limit(program):
    h = w = fl.parameter("w", value=np.float64(1))
    for _ in range(2_000):
        h = -h
    assert run(fl.gradients(h, [w])) == [1]


@pytest.mark.parametrize("cut", [fl.stop_gradient, fl.floor])
def test_asking_for_a_cuts_own_gradient_does_not_open_it(program, cut):
    w = fl.parameter("w", value=2.0)
    held = cut(w)
    loss = held * w
    assert run(fl.gradients(loss, [held, w])) == [2, 2]
    with fl.override_gradient(cut, lambda dy, y, x: dy):
        assert run(fl.gradients(loss, [held, w])) == [2, 4]
