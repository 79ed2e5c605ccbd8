"""The registry, users' ops, overrides and stale gradients."""

import copy

import numpy as np
import pytest

import fluidnb as fl
from fluidnb import registry
from tests.core.support import assert_gradients, normal, refused, run, snapshot


def define_cube(factor=3):
    """What running a notebook cell does."""

    @fl.op
    def cube(xp, x):
        return x * x * x

    cube.gradient(lambda dy, y, x: dy * factor * x * x)
    return cube


def slope(loss, w):
    return run(fl.gradients(loss, [w])[0])


def test_a_grad_op_is_an_ordinary_op_with_a_grad_op():
    define_cube()
    for name in ("tanh", "cube", "recurrent"):
        assert registry.grad_op_type(name) == f"{name}_grad"
        assert registry.grad_op_type(f"{name}_grad") == f"{name}_grad_grad"
    with refused("Did you mean `tanh`?"):
        registry.grad_op_type("tahn")


def test_in_place_follows_from_what_the_rule_reads():
    assert all(map(registry.is_in_place, ["tanh", "sigmoid", "relu", "exp", "sqrt", "floor"]))
    assert not any(map(registry.is_in_place, ["sin", "log", "square", "abs", "matmul"]))
    with fl.override_gradient("tanh", lambda dy, y, x: dy / fl.cosh(x) ** 2):
        assert not registry.is_in_place("tanh")
    cube = define_cube()
    assert not registry.is_in_place("cube")
    cube.gradient(lambda dy, y, x: dy * 3 * (y * y) ** (1 / 3) * fl.ones(x.shape))
    assert registry.is_in_place("cube")


def test_a_users_op_does_not_replace_a_built_in(program):
    @fl.op
    def softplus(xp, x):
        return xp.logaddexp(x, 0) + 1

    @softplus.gradient
    def _(dy, y, x):
        return dy * fl.sigmoid(x)

    w = fl.parameter("w", value=normal(3))
    ours, theirs = fl.softplus(w), softplus(w)
    np.testing.assert_allclose(run(theirs - ours), 1)
    assert theirs.op.type == "softplus"
    assert_gradients(fl.sum(theirs**2), order=3)
    with refused("built in", "override_gradient"):
        fl.tanh.gradient(lambda dy, y, x: dy)


def test_attributes_and_several_outputs(program):
    @fl.op
    def polar(xp, r, angle, turns=1, *, scale):
        return scale * r * xp.cos(turns * angle), scale * r * xp.sin(turns * angle)

    @polar.gradient
    def _(dy, y, r, angle, turns):
        return (dy[0] * y[0] + dy[1] * y[1]) / r, turns * (dy[1] * y[0] - dy[0] * y[1])

    r, angle = fl.parameter("r", value=normal(3, 1)), fl.parameter("angle", value=normal(2))
    a, b = polar(r, angle, 2, scale=0.5)
    assert a.op.attrs == {"turns": 2, "scale": 0.5} and a.shape == b.shape == (3, 2)
    assert_gradients(fl.sum(a * fl.sin(b)), order=2)
    assert_gradients(fl.sum(b), order=2)
    with refused("`scale` is missing", leaving=program):
        polar(r, angle)


def test_attributes_are_fixed_when_the_op_is_added(program):
    @fl.op
    def shift(xp, x, by=None):
        return x + xp.asarray(by["rows"])

    settings = {"rows": [1, 2]}
    y = shift(fl.zeros(2), by=settings)
    settings["rows"][0] = 9
    assert run(y).tolist() == [1, 2]


KERNELS = {
    "partition": (lambda xp, x: xp.partition(x, 0, axis=0), ("n", 3)),
    "delete": (lambda xp, x: xp.delete(x, 0, axis=0), ("n - 1", 3)),
    "repeat": (lambda xp, x: xp.repeat(x, 2, 0).ravel(), ("6*n",)),
    "gram": (lambda xp, x: xp.inner(x, x), ("n", "n")),
    "median": (lambda xp, x: xp.median(x), ()),
    "python": (lambda xp, x: float(x.sum()) if x[0, 0] > 0 else 0.0, ()),
    "traced": (lambda xp, x: xp.concatenate([x, xp.exp(x)]).T, (3, "2*n")),
    "integers": (lambda xp, x: xp.argsort(x), ("n", 3)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_shapes_are_inferred_from_the_kernel(program, name):
    kernel, shape = KERNELS[name]
    y = fl.op(kernel, name=name)(fl.data("x", ("n", 3), "float64"))
    assert y.shape == shape
    for n in (1, 5):
        expected = np.asarray(kernel(np, normal(n, 3)))
        np.testing.assert_allclose(run(y, {"x": normal(n, 3)}), expected, strict=True)


def test_a_shape_that_depends_on_the_values(program):
    y = fl.op(lambda xp, x: xp.unique(x))(fl.data("x", (4,)))
    assert run([y.sum() / y.shape[0]], {"x": [1, 5, 1, 1]}) == [3]


def test_a_shape_that_depends_on_a_constant_operand(program):
    repeat, x = fl.op(lambda xp, x, times: xp.repeat(x, times)), fl.data("x", (2,))
    assert [run(repeat(x, n), {"x": [1, 2]}).shape for n in (2, 3)] == [(4,), (6,)]


def test_a_shape_rule_and_its_check(program):
    @fl.op(shape=lambda x, k: (k,))
    def largest(xp, x, k=2):
        return xp.sort(x)[::-1][:k]

    y = largest(fl.data("x", ("n",)), k=3)
    assert run(y, {"x": [1, 4, 2, 3]}).tolist() == [4, 3, 2]
    with refused("`largest`", "shape (1,)", "float32[3]"):
        run(y, {"x": [1]})


def test_a_traced_kernel_runs_as_primitives_and_an_opaque_one_as_it_is(program):
    x = fl.data("x", (2,))
    for kernel, expected in [(lambda xp, x: xp.exp(x), "exp"), (lambda xp, x: xp.i0(x), "mine")]:
        plan = fl.Executor().plan(program, [fl.op(kernel, name="mine")(x)])
        assert [op.type for op in plan.lowered.block.ops] == [expected]


def test_tracing_never_freezes_what_a_kernel_reads_or_tests(program):
    scale = [2]
    x = fl.data("x", ("n",))
    scaled = fl.op(lambda xp, x: x * scale[0])(x)
    centred = fl.op(lambda xp, x: x if x.shape[0] == 1 else x - x.mean())(x)
    assert run([scaled, centred], {"x": [5]}) == [10, 5]
    scale[0] = 3
    assert run(scaled, {"x": [5]}) == 15


def test_a_trace_that_gives_other_values_is_not_used(program):
    @fl.op
    def aliased(xp, x):
        doubled = same = x * 1
        doubled *= 2  # an array changes in place, a variable does not
        return doubled + same

    assert run(aliased(fl.data("x", (1,))), {"x": [1]}) == 4


def test_a_kernel_may_write_into_its_input_and_keep_its_output(program):
    kept = np.zeros(2, "float32")

    @fl.op
    def careless(xp, x):
        x[0] = 100
        kept[:] = x
        return kept

    w, x = fl.parameter("w", value=[1, 2]), fl.data("x", (2,))
    feed = {"x": np.array([3, 4], "float32")}
    found = run([careless(w), careless(x), w + x], feed)
    assert [a.tolist() for a in found] == [[100, 2], [100, 4], [4, 6]]


def test_an_opaque_kernel_in_a_loop_to_second_order(program):
    @fl.op
    def cube_root(xp, x):
        return xp.cbrt(x)

    cube_root.gradient(lambda dy, y, x: dy / (3 * y * y))
    w = fl.parameter("w", value=normal(2))
    _, last = fl.recurrent(lambda x_t, h: (None, cube_root(h * w + x_t)), normal(3, 2) + 5, w)
    assert_gradients(last.sum(), order=2)


def test_a_random_kernel_is_never_drawn_again_for_its_gradient(program):
    noisy = fl.op(lambda xp, x: x * xp.random.rand(*x.shape), name="noisy")
    noisy.gradient(lambda dy, y, x: dy * y / x)
    w = fl.parameter("w", value=np.ones(1))
    outputs, _ = fl.recurrent(lambda *_: (noisy(w), ()), np.ones(3), ())
    drawn, gradient = run([outputs, *fl.gradients(outputs.sum(), [w])])
    assert len(set(drawn.flat)) == 3 and gradient == pytest.approx(drawn.sum())
    chosen = fl.cond(True, lambda: noisy(w), lambda: w)
    with refused("`noisy`", "other results each time", leaving=program):
        fl.gradients(chosen, [w])


def test_ops_from_one_factory_stay_apart(program):
    def scaler(factor):
        @fl.op
        def scale(xp, x):
            return times(x)

        def times(x):  # not yet bound when the op is defined
            return x * factor

        return scale

    one = fl.ones(())
    assert run([scaler(2)(one), scaler(3)(one)]) == [2, 3]


def test_a_rule_may_give_no_gradient(program):
    @fl.op
    def gate(xp, x, threshold):
        return x * (x > threshold)

    gate.gradient(lambda dy, y, x, threshold: (dy * (x > threshold), None))
    w, t = fl.parameter("w", value=2.0), fl.parameter("t", value=1.0)
    loss = gate(w, fl.exp(-t))
    (_, dw), (_, dt) = fl.append_backward(loss)
    assert run(dw) == 1 and dt is None
    with refused("`gate` passes no gradient"):
        fl.gradients(loss, [t])


def test_an_op_without_a_rule_matters_only_on_the_path(program):
    @fl.op
    def plain(xp, x):
        return x + 1

    w, x = fl.parameter("w", ()), fl.data("x", ())
    fl.append_backward(plain(x) * w)
    loss = plain(w)
    with refused("`plain`", "@plain.gradient", "loss = plain(w)", leaving=program):
        fl.append_backward(loss)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda dy, y, a, b: dy, "1 gradient(s) for 2 input(s)"),
        (lambda dy, y, a, b: (dy.T, dy), "shape (3, 2)"),
        (lambda dy, y, a, b: (dy.sum(0), dy), "shape (3,)"),
        (lambda dy, y, a, b: (fl.stack([dy, dy]), dy), "shape (2, 2, 3)"),
        (lambda dy, y, a, b: (0, dy), "return None"),
        (lambda dy, y, a, b: (dy > 0, dy), "dtype bool"),
        (lambda dy, y, a: dy, "rule(dy, y, a, b)"),
        (lambda dy, y, a, b: (dy if a > 0 else 0, dy), "fl.where"),
        (lambda dy, y, a, b: (dy * fl.parameter("p", ()), dy), "cannot be declared inside"),
        (lambda dy, y, a, b: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_bad_rules(program, rule, message):
    @fl.op
    def plus(xp, a, b):
        return a + b

    plus.gradient(rule)
    loss = plus(fl.parameter("a", (2, 3)), fl.parameter("b", (3,))).sum()
    with refused("rule of `plus` (test_custom_ops.py, line", message, leaving=program):
        fl.append_backward(loss)


def test_a_rule_cannot_read_the_programs_variables(program):
    w, cube = fl.parameter("w", ()), define_cube()
    loss = cube(w)
    for rule in (lambda dy, y, x: dy * (w * w), lambda dy, y, x: w):
        cube.gradient(rule)
        with refused("only its", leaving=program):
            fl.append_backward(loss)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: fl.op(lambda x: x), "xp, x"),
        (lambda x: fl.op("name"), "decorates a function"),
        (lambda x: fl.op(lambda xp, x: x).gradient(None), "must be a function"),
        (lambda x: fl.op(lambda xp, x: xp.sigmoid(x))(x), "sigmoid"),
        (lambda x: fl.op(lambda xp, x: fl.tanh(x))(x), "compute with `xp`"),
        (lambda x: fl.op(lambda xp, x: None)(x), "real numbers"),
        (lambda x: fl.op(lambda xp, x: x @ x.T @ x.T)(x), "failed on sample inputs"),
        (lambda x: fl.op(lambda xp, x: x, shape=lambda: 1)(x), "shape rule"),
        (lambda x: fl.op(lambda xp, x: x, shape=(2, 3))(x), "shape rule"),
        (lambda x: fl.op(lambda xp, x: x)(x, x), "got 2 arguments"),
        (lambda x: fl.override_gradient("tahn", abs).__enter__(), "Did you mean `tanh`?"),
        (lambda x: fl.override_gradient("tanh", None).__enter__(), "must be a function"),
        (lambda x: fl.override_gradient("cond", abs).__enter__(), "ops inside it"),
    ],
)
def test_bad_definitions(program, make, message):
    x = fl.data("x", (2, 3))
    with refused(message, leaving=program):
        make(x)


def test_running_the_cell_again_replaces_the_rule(program):
    w = fl.parameter("w", value=2.0)
    loss = define_cube(factor=2)(w)
    ((_, wrong),) = fl.append_backward(loss)
    update = fl.optimizer.SGD(0.0).minimize(loss)
    assert run([wrong, update]) == [8, 8]
    define_cube(factor=3)
    for stale in (wrong, update):
        with refused("`cube`", "has changed", "fl.append_backward(loss)", leaving=program):
            run(stale)
    assert run(loss) == 8
    ((_, right),) = fl.append_backward(loss)
    assert right is program.var("w@GRAD") and run(right) == 12
    run(fl.optimizer.SGD(1.0).minimize(loss))
    assert w.value == -10


def test_running_the_cell_again_unchanged_changes_nothing(program):
    loss = define_cube()(fl.parameter("w", value=2.0))
    pairs, before = fl.append_backward(loss), snapshot(program)
    define_cube()
    assert run(pairs[0][1]) == 12
    assert fl.append_backward(loss) == pairs and snapshot(program) == before


def test_a_new_kernel_reaches_existing_programs(program):
    y = define_cube()(fl.parameter("w", value=2.0))
    assert run(y) == 8
    fl.op(lambda xp, x: x + 1, name="cube")
    assert run(y) == 3


def test_a_second_derivative_of_a_changed_rule_is_stale(program):
    w = fl.parameter("w", value=2.0)
    cube = define_cube()
    cube.gradient(lambda dy, y, x: 5 * x * x)  # its derivative needs nothing from the first pass
    (second,) = fl.gradients(fl.gradients(cube(w), [w])[0], [w])
    assert run(second) == 20
    define_cube()
    with refused("has changed"):
        run(second)


def test_a_rule_that_differs_only_in_an_array_attribute_is_stale(program):
    weigh = fl.op(lambda xp, x, by=None: x * by)
    w, cube = fl.parameter("w", value=2.0), define_cube()
    cube.gradient(lambda dy, y, x: weigh(dy, by=np.array(1.0)))
    (gradient,) = fl.gradients(cube(w), [w])
    cube.gradient(lambda dy, y, x: weigh(dy, by=np.array(2.0)))
    with refused("has changed"):
        run(gradient)


def test_an_override_holds_for_the_passes_generated_inside_it(program):
    w = fl.parameter("w", value=0.0)
    _, loss = fl.recurrent(lambda _, h: (None, fl.tanh(h)), np.ones(2), w)
    with fl.override_gradient("tanh", lambda dy, y, x: 2 * dy):
        (overridden,) = fl.gradients(loss, [w])
        assert fl.gradients(loss, [w])[0] is overridden
        with fl.override_gradient(fl.tanh, lambda dy, y, x: 3 * dy):
            assert slope(loss, w) == 9
    assert slope(loss, w) == 1 and run(overridden) == 4
    with fl.override_gradient("tanh", fl.negative.rule):
        assert slope(fl.tanh(w).named("once"), w) == -1
    assert slope(program.var("once"), w) == 1


def test_an_override_ends_with_an_exception(program):
    with pytest.raises(ValueError), fl.override_gradient("exp", lambda dy, y, x: 0 * dy):
        raise ValueError
    w = fl.parameter("w", value=0.0)
    assert slope(fl.exp(w), w) == 1


@pytest.mark.parametrize("name", ["floor", "sum", "cube"])
def test_any_op_can_be_overridden_by_its_public_name(program, name):
    function = define_cube() if name == "cube" else getattr(fl, name)
    w = fl.parameter("w", value=1.5)
    with fl.override_gradient(name, lambda dy, y, x: 7 * dy):
        assert slope(function(w), w) == 7


def test_a_grad_op_can_have_a_rule_of_its_own(program):
    cube, w = define_cube(), fl.parameter("w", value=2.0)
    (first,) = fl.gradients(cube(w), [w])
    assert slope(first, w) == 12

    @cube.grad_op.gradient
    def _(ddx, dx, dy, x):
        return None, 100 * ddx

    assert slope(first, w) == 100
    with fl.override_gradient("tanh_grad", lambda ddx, dx, dy, y: (None, 5 * ddx)):
        assert slope(fl.gradients(fl.tanh(w - 2), [w])[0], w) == 5
    with refused("generated"):
        cube.grad_op(w)


def test_a_rule_may_hold_loops_and_branches(program):
    @fl.op
    def fourth(xp, x):
        return x**4

    @fourth.gradient
    def _(dy, y, x):
        _, cubed = fl.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * x), (0, x))
        return fl.cond(x > 0, lambda: 4 * dy * cubed, lambda: -4 * dy * abs(cubed))

    assert_gradients(fl.sin(fourth(fl.parameter("w", value=np.float64(-0.7)))), order=3)


@pytest.mark.parametrize("where", ["output", "stateless", "branch", "branch in a loop"])
def test_a_rule_that_gives_none_cuts_inside_a_block_too(program, where, tmp_path):
    frozen = fl.op(lambda xp, x: 2 * x, name="frozen")
    frozen.gradient(lambda dy, y, x: None)
    w, v = fl.parameter("w", (3,)), fl.parameter("v", ())

    def branch(h):
        return fl.cond(v > 0, lambda: frozen(h), lambda: frozen(-h))

    cut = {
        "output": lambda: fl.recurrent(lambda x_t, h: (frozen(h), h + x_t), w, 0.0)[0],
        "stateless": lambda: fl.recurrent(lambda x_t, _: (frozen(x_t), None), w, None)[0],
        "branch": lambda: branch(w),
        "branch in a loop": lambda: fl.recurrent(lambda x_t, h: (branch(h), h + x_t), w, 0.0)[0],
    }
    loss = fl.sum(cut[where]() * v)
    with refused("`frozen` passes no gradient"):
        fl.gradients(loss, [w])
    (_, none), (_, gradient) = fl.append_backward(loss)
    assert none is None
    fl.save(program, tmp_path / "cut")
    assert run(fl.load(tmp_path / "cut").var(gradient.name)) == run(gradient)
    frozen.gradient(lambda dy, y, x: 2 * dy)
    with refused("has changed"):
        run(gradient)
    assert fl.append_backward(loss)[0][1] is not None


def test_a_saved_copy_still_knows_that_its_gradient_is_stale(program, tmp_path):
    cube = define_cube()
    loss = fl.sum(
        fl.recurrent(lambda x_t, h: (None, cube(h + x_t)), fl.parameter("w", (2,)), 0.0)[1]
    )
    update = fl.optimizer.SGD().minimize(loss)
    twin = copy.deepcopy(program)
    assert fl.optimizer.SGD().minimize(twin.var(loss.name)) is twin.var(update.name)
    fl.save(twin, tmp_path / "twin")
    cube.gradient(lambda dy, y, x: dy)
    with refused("has changed"):
        run(fl.load(tmp_path / "twin").var(update.name))


@pytest.mark.parametrize("shape", [None, lambda a: a.shape])
def test_a_kernel_that_never_ends_on_negative_samples(program, shape):
    @fl.op(shape=shape)
    def newton(xp, a, tolerance=1e-6):
        root = xp.ones_like(a)
        while xp.abs(root * root - a).max() > tolerance:
            root = (root + a / root) / 2
        return root

    assert run(newton(fl.data("a", ("n",))), {"a": [4, 9]}) == pytest.approx([2, 3])


def test_a_misused_variable_in_a_rule_gives_that_line_and_its_own_remedy():
    ramp = fl.op(name="ramp")(lambda xp, x: xp.maximum(x, 0))

    @ramp.gradient
    def _(dy, y, x):
        return dy if x > 0 else 0 * dy

    with fl.Program(), pytest.raises(fl.GradientError) as caught:
        fl.append_backward(ramp(fl.parameter("w", ())))
    *_, line, remedy = str(caught.value).splitlines()
    assert "dy if x > 0" in line and "fl.where" in remedy


def test_an_attribute_may_share_its_name_with_a_rules_starred_inputs():
    scaled = fl.op(name="scaled")(lambda xp, a, *, x: a * x)
    scaled.gradient(lambda dy, y, *x: dy * y / x[0])
    assert fl.check_op(scaled, [1.0, 2.0], x=3).ok
