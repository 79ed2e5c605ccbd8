"""Building: declarations, operators, dtypes, cells run twice, and the errors for mistakes."""

import copy
import inspect
import operator
import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest

import fluidnb as fl
from tests.core.support import normal, refused, run, snapshot


def test_an_op_records_its_operands_and_the_users_line(program):
    x = fl.data("x", ("batch", 8))
    y, line = fl.softmax(x, axis=0), inspect.currentframe().f_lineno
    op = y.op
    assert program.blocks[0].ops == [op]
    assert (op.type, op.inputs, op.outputs, op.attrs) == ("softmax", [x], [y], {"axis": 0})
    assert (op.source.file, op.source.line) == (__file__, line)
    assert (y.shape, y.dtype, y.stop_gradient) == (("batch", 8), np.float32, False)
    assert x.stop_gradient and x.op is None
    assert program.var(y.name) is y


def test_the_listing(program):
    x, w = fl.data("x", ("time", 2)), fl.parameter("w", (2,))
    fl.recurrent(lambda x_t, h: (None, h * x_t + 1), x[::2], w)
    assert str(program).splitlines() == [
        "block 0:",
        "  data x: float32[time, 2]",
        "  parameter w: float32[2]",
        "  slice_0: float32[((time + 1)//2), 2] = slice(x, key=(::2,), shape=None)",
        "  recurrent_0: float32[2] = recurrent(w, slice_0, 1.0, length=((time + 1)//2), "
        "states=1, reverse=False, limited=False)",
        "    block 1(state_0: float32[2], step_input_0: float32[2]):",
        "      multiply_0: float32[2] = multiply(state_0, step_input_0)",
        "      add_0: float32[2] = add(multiply_0, 1.0)",
        "      return add_0",
    ]


def test_there_is_no_default_program():
    for make in (lambda: fl.data("x", ()), lambda: fl.zeros(2), lambda: fl.tanh(1.0)):
        with refused("with fl.Program()"):
            make()


def test_importing_loads_no_heavy_module():
    code = "import sys, fluidnb; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"anywidget", "ipywidgets", "IPython", "llvmlite", "cupy", "torch", "jax"}


def test_initial_values_depend_on_the_seed_and_the_name_alone():
    def values(seed, names):
        with fl.Program(seed=seed):
            return {name: fl.parameter(name, (3, 3)).value.tobytes() for name in names}

    assert values(0, "ab") == values(0, "ba")
    assert len({*values(0, "ab").values(), *values(1, "ab").values()}) == 4


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.ones(2), "float64"),
        (np.ones(2, "f2"), "float16"),
        (np.arange(2), "float32"),
        (1.5, "f4"),
    ],
)
def test_a_parameter_keeps_a_float_arrays_dtype(program, value, dtype):
    w = fl.parameter("w", value=value)
    assert w.dtype == w.value.dtype == dtype


def test_a_parameters_value_is_its_own(program):
    first, second = np.ones(2), np.full(2, 2.0)
    w = fl.parameter("w", value=first)
    doubled = w * 2 + first
    first[:] = 9
    assert run(doubled).tolist() == [3, 3]
    w.value = second
    second[:] = 9
    assert run(doubled).tolist() == [5, 5]
    w.value -= 1
    assert run(doubled).tolist() == [3, 3]
    with refused("`w`", "(2,)", "(3,)", leaving=program):
        w.value = np.ones(3)
    with refused("`doubled` is not a parameter"):
        doubled.value  # noqa: B018


BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
BINARY += ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("name", BINARY)
def test_operators_take_variables_arrays_and_scalars_on_either_side(program, name):
    apply = getattr(operator, name)
    a, b = np.abs(normal(2, 2)) + 1, np.abs(normal(2)) + 1
    x, y = fl.data("x", ("n", 2), "float64"), fl.data("y", (2,), "float64")
    cases = [((x, y), (a, b)), ((x, b), (a, b)), ((a, y), (a, b)), ((x, b.tolist()), (a, b))]
    if name != "matmul":
        cases += [((x, 2), (a, 2)), ((2.5, x), (2.5, a)), ((np.float32(2), x), (2, a))]
    for operands, arrays in cases:
        found = run(apply(*operands), {"x": a, "y": b})
        np.testing.assert_allclose(found, apply(*arrays), strict=True)


def test_numpys_functions_add_ops(program):
    x = fl.data("x", (2, 3), "float64")

    def formula(x):
        return np.sum(np.concatenate([np.tanh(x), abs(-x)]).T[1:, ::-1], axis=0)

    np.testing.assert_allclose(run(formula(x), {"x": normal(2, 3)}), formula(normal(2, 3)))
    with refused("`cbrt` has no op", "@fl.op"):
        np.cbrt(x)


def test_methods_follow_numpys(program):
    array = normal(3, 3)
    x = fl.data("x", (3, 3), "float64")
    calls = dict.fromkeys(["sum", "max", "std", "cumprod", "argsort", "argmin", "take"], (1,))
    calls |= {"repeat": (2, 0), "round": (1,), "diagonal": (), "trace": (), "flatten": ()}
    calls |= {"reshape": (1, -1), "transpose": (1, 0), "swapaxes": (0, 1), "clip": (0, 1)}
    for name, arguments in calls.items():
        found = run(getattr(x, name)(*arguments), {"x": array})
        np.testing.assert_allclose(found, getattr(array, name)(*arguments), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_what_has_no_dtype_of_its_own_adopts_the_float_variables(program, dtype):
    fl.data("unrelated", (), "float64")
    x, n = fl.data("x", ("batch",), dtype), fl.data("n", ("batch",), "int64")
    others = [2, 2.5, np.sqrt(8), np.ones(1), np.arange(1), n, n > 0, n / 2, n * 0.5]
    others += [fl.zeros("batch"), fl.ones(1) * 2, fl.constant(0.1), x.shape[0], 1 / x.shape[0]]
    results = [x / other for other in others] + [fl.where(n > 0, x, 0.1)]
    found = run(results, {"x": [1], "n": [2]})
    assert {v.dtype.name for v in (*results, *found)} == {dtype}


def test_float_variables_promote(program):
    x, wide = fl.data("x", ()), fl.data("wide", (), "float64")
    for other in (wide, fl.zeros((), "float64"), fl.constant(1, "float64"), x.astype("float64")):
        assert (x + other).dtype == "float64"


def test_a_constant_is_rounded_only_to_the_dtype_that_it_meets(program):
    tenth = fl.constant(0.1)
    x = fl.data("x", (), "float64")
    assert run([x * tenth, x * 0.1], {"x": 1}) == [0.1, 0.1]


def test_integers_stay_integers(program):
    n = fl.data("n", (), "int8")
    assert [v.dtype.name for v in (n + 1, n // 2, n / 2, n > 1)] == [
        *("int8", "int8", "float32", "bool")
    ]
    with refused("300", leaving=program):
        n + 300


def test_an_op_on_existing_variables_joins_their_program():
    with fl.Program() as first:
        x = fl.data("x", ("batch",))
    with fl.Program() as second:
        inside = x * 2 + np.ones(1)
    outside = fl.where(x > 0, inside / np.sqrt(x.shape[0]), 1 / x.size)
    with first:
        w = fl.parameter("w", ())
    assert inside.program is outside.program is w.program is first
    assert not second.variables


def test_declaring_again_returns_the_variable_with_its_value(program):
    def cell():
        return fl.data("x", ("n",)), fl.parameter("w", (2,)), fl.parameter("b", value=[1, 2])

    first = cell()
    first[1].value = first[2].value = [7, 8]
    before = snapshot(program)
    assert cell() == first
    assert snapshot(program) == before


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: fl.parameter("w", (3,)), "already declared as parameter float32[2]"),
        (lambda: fl.parameter("w", (2,), "float64"), "already declared"),
        (lambda: fl.parameter("w", value=[1, 2]), "another initial value"),
        (lambda: fl.data("w", (2,)), "already declared"),
        (lambda: fl.data("h", (2,)), "already names a value"),
        (lambda: fl.data("x", (None, 2)), '"batch"'),
        (lambda: fl.data("x", (-1, 2)), '"batch"'),
        (lambda: fl.data("x", (2.0,)), "whole number"),
        (lambda: fl.data("x", (1,) * 65), "at most 64 axes"),
        (lambda: fl.data("x", (2,), "complex64"), "complex64"),
        (lambda: fl.data("x", (2,), "flaot32"), "flaot32"),
        (lambda: fl.data("", (2,)), "A name is a string"),
        (lambda: fl.data((2,), "x"), "A name is a string"),
        (lambda: fl.parameter("p"), "a shape or a value"),
        (lambda: fl.parameter("p", ("batch", 2)), "must be numbers"),
        (lambda: fl.parameter("p", (2,), "int64"), "holds floats"),
        (lambda: fl.parameter("p", (2,), value=np.ones(3)), "(3,)"),
        (lambda: fl.parameter("p", value=[[1], [1, 2]]), "equal lengths"),
        (lambda: fl.parameter("p", (10**10, 10**10)), "cannot be initialised"),
        (lambda: fl.parameter("p", (2,), initializer="zeros"), "initializer(random, shape)"),
        (lambda: fl.Program(seed=-1), "seed"),
        (lambda: fl.Program(seed=0.5), "seed"),
    ],
)
def test_bad_declarations(program, declare, message):
    fl.tanh(fl.parameter("w", (2,))).named("h")
    with refused(message, leaving=program):
        declare()


def test_a_generated_name_gives_way_to_a_declared_one(program):
    y = fl.tanh(fl.data("x", ()))
    w = fl.parameter(y.name, value=2.0)
    assert (w.name, program.var("tanh_0"), program.var(y.name)) == ("tanh_0", w, y)
    assert run(y + w, {"x": 0}) == 2


def test_name_scopes(program):
    with fl.name_scope("encoder"), fl.name_scope("first"):
        h = fl.tanh(fl.parameter("w", ()) * fl.data("x", ())).named("h")
    assert {"encoder/first/w", "x", "encoder/first/h"} <= program.variables.keys()
    assert h.op.scope == ("encoder", "first") and fl.tanh(h).op.scope == ()


def test_repeating_minimize_never_doubles_an_update(program):
    w = fl.parameter("w", value=1.0)
    loss = w * w
    update = fl.optimizer.SGD(0.25).minimize(loss)
    before = snapshot(program)
    again = fl.optimizer.SGD(0.25).minimize(loss)
    assert snapshot(program) == before
    run([update, again])
    assert w.value == 0.5
    slower = fl.optimizer.SGD(0.125).minimize(loss)
    with refused("`w`", leaving=program):
        run([update, slower])
    run(slower)
    assert w.value == 0.375


def test_a_shape_error_gives_the_rule_the_offenders_the_line_and_a_remedy(program):
    hidden, w_out = fl.tanh(fl.data("x", ("batch", 64))), fl.parameter("w_out", (32, 10))
    with refused(leaving=program) as caught:
        hidden @ w_out
    assert str(caught.value).splitlines() == [
        "matmul takes (m, k) and (k, n), but k is 64 in `hidden` and 32 in `w_out`.",
        "    hidden: float32[batch, 64]",
        "    w_out: float32[32, 10]",
        f"  In test_program.py, line {caught.value.source.line}: hidden @ w_out",
        "  Give `w_out` 64 rows, or make `hidden` 32 wide.",
    ]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + np.ones((4, 3)), "batch"),
        (lambda x: x + x.program.var("other"), "do not broadcast"),
        (lambda x: x[:, 3], "Index 3 is out of range"),
        (lambda x: x[:, [0, -4]], "Index -4 is out of range"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x + "text", "real numbers"),
        (lambda x: x + None, "real numbers"),
        (lambda x: x + 1j, "real numbers"),
        (lambda x: fl.add(x, [x]), "fl.stack"),
        (lambda x: fl.tanh(x, 2), "tanh takes (x)"),
        (lambda x: fl.softmax(x, axes=1), "Did you mean `axis`?"),
        (lambda x: fl.softmax(x, x), "attribute"),
        (lambda x: fl.softmax(x, 2), "out of range"),
        (lambda x: 1 if x else 0, "fl.cond"),
        (lambda x: x and x, "fl.cond"),
        (lambda x: 1 in x, "fl.any"),
        (float, "Executor.run"),
        (np.asarray, "Executor.run"),
        (lambda x: x.item(), "Executor.run"),
        (lambda x: f"{x:.3f}", "Executor.run"),
        (list, "fl.recurrent"),
        (lambda x: range(x.shape[0]), "fl.recurrent"),
        (lambda x: operator.setitem(x, 0, 1), "fl.where"),
        (lambda x: operator.iadd(np.ones(3), x), "a = a + x"),
        (lambda x: x.program.var("othr"), "Did you mean `other`?"),
        (lambda x: pickle.dumps(x.program), "fl.save"),
    ],
)
def test_mistakes(program, mistake, message):
    x = fl.data("x", ("batch", 3))
    fl.data("other", ("rows", 3), "float64")
    with refused(message, leaving=program):
        mistake(x)


def test_variables_of_two_programs(program):
    new = fl.data("new", ())
    with fl.Program():
        old = fl.data("old", ())
    with refused("`new`", "`old`", "two programs", leaving=program):
        new + old


def test_comparing_with_what_is_no_operand_adds_no_op(program):
    x = fl.data("x", ())
    assert x not in [None, "x", object(), program]
    assert x not in program.parameters and f"{x}" == "<x: float32[]>"
    assert not program.blocks[0].ops


def test_an_interrupted_call_leaves_the_program_as_it_was(program):
    x = fl.data("x", ("time",))
    before = snapshot(program)

    def step(x_t, h):
        with fl.name_scope("cell"):
            fl.dropout(h * fl.parameter("w", value=np.float64(1))).named("h")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fl.recurrent(step, x, 0.0)
    assert snapshot(program) == before


def test_a_copy_trains_on_its_own(program):
    w = fl.parameter("w", value=[1.0])
    update = fl.optimizer.SGD(0.25).minimize(w * w)
    twin = copy.deepcopy(program)
    twin.var("w").value *= 2
    run(twin.var(update.name))
    assert (w.value, twin.var("w").value) == (1, 1) and str(twin) == str(program)


def test_a_name_means_what_its_cell_made_last(program):
    x = fl.data("x", ())
    first, _ = (x + 1).named("y"), (x + 2).named("y")
    assert fl.Executor().run(program, {"x": 0}, ["y", first]) == [2, 1]


def test_a_cell_that_runs_again_takes_over_the_names_of_its_gradients_and_update(program, tmp_path):
    names = {"fl": fl, "w": fl.parameter("w", value=1.0)}
    for factor in (2, 3, 4):
        cell = tmp_path / f"cell{factor}.py"
        cell.write_text(f"loss = {factor} * w\nupdate = fl.optimizer.SGD(0).minimize(loss)")
        runpy.run_path(str(cell), names)
        assert fl.Executor().run(program, {}, ["w@GRAD", "update"]) == [factor, factor]


def test_an_optimizers_settings_cannot_change_behind_its_update():
    with refused("`learning_rate` is fixed", "fl.data"):
        fl.optimizer.Adam().learning_rate = 0.1


def test_pytorchs_spellings_lead_to_ours(program):
    x = fl.data("x", (2,))
    for mistake, ours in (
        (lambda: x.backward(), "fl.append_backward"),
        (lambda: x.exp(), r"fl.exp\(x\)"),
        (lambda: fl.cat([x, x]), "fl.concatenate"),
        (lambda: x.sum(dim=0), "sum takes .*\n.*\n.*`axis`"),
        (lambda: fl.max(x, x), "fl.maximum"),
        (lambda: fl.parameter("w", np.ones(2)), "value="),
    ):
        with pytest.raises((AttributeError, fl.Error), match=ours):
            mistake()
