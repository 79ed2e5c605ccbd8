"""A bad argument is an fl.Error at the user's line, when the op is added, and adds nothing."""

import ast
import copy
import inspect

import numpy as np
import pytest

import fluidnb as fl
from fluidnb.control_flow.nesting import leaves
from tests.ops.cases import NAMES, draw, run
from tests.ops.table import ROWS, Row, real

# What each argument is replaced by in turn. Many are fine in some places, and must then run.
STRANGE = [
    "None",
    "'no good'",
    "-1",
    "0",
    "7",
    "1.5",
    "nan",
    "True",
    "()",
    "(1, 1)",
    "(None, 2.5)",
    "[[1], [1, 2]]",
    "{}",
    "range(2)",
    "1j",
    "array([0, 1])",
    "scalar",
    "cube",
    "booleans",
    "ids",
]
OPERATORS = """add subtract multiply divide floor_divide remainder power matmul
equal not_equal less less_equal greater greater_equal"""
LAYERS = {
    "layers.fc(x, 3, 'relu', bias=True, initializer=initializers.normal(1, 0), name='a')": "a b",
    "layers.embedding(ids, 3, 2, dtype='float32')": "a",
    "layers.conv2d(x, 2, 2, stride=1, padding=0, dilation=1, groups=1)": "c 2 h w",
    "layers.batch_norm(x, axis=1, momentum=0.9, epsilon=1e-5)": "a b",
    "layers.layer_norm(x, axis=1, epsilon=1e-5)": "a b",
    "layers.multi_head_attention(x, 2, memory=x, mask=None, causal=True)": "c a b",
    "layers.rnn(x, 2, 'tanh', lengths=None, initial_state=None, layers=1)": "c a b",
    "layers.gru(x, 2, bidirectional=False, dropout=0)": "c a b",
    "layers.lstm(x, 2, initial_state=None)": "c a b",
    "layers.lstm_cell(x, (x, x))": "a b",
    "layers.gru_cell(x, x)": "a b",
}


def _calls():
    """For each public op, the table's call of it that passes the most arguments."""
    longest = {}
    by_name = [f"{name}(x, x)" for name in OPERATORS.split()] + ["negative(x)", "constant(x)"]
    by_name += [f"bitwise_{name}(ids, ids)" for name in ("and", "or", "xor")] + ["invert(ids)"]
    for row in ROWS + [Row(call, "", None, {"x": real("a a")}, True, True) for call in by_name]:
        for node in ast.walk(ast.parse(row.ours)):
            name = getattr(getattr(node, "func", None), "id", "")
            if name in fl.ops.PUBLIC:
                count = len(node.args) + len(node.keywords)
                if count > longest.get(name, (0,))[0] and "lambda" not in row.ours:
                    longest[name] = count, ast.unparse(node), row
    rows = {call: row for _, call, row in longest.values()}
    for call, axes in LAYERS.items():
        rows[call] = Row(call, "", None, {"x": real(axes)}, True, True)
    return rows


CALLS = _calls()


def _variations(call):
    """The call with each argument, given or defaulted, replaced by each strange value."""
    tree = ast.parse(call, mode="eval").body
    signature = inspect.signature(eval(ast.unparse(tree.func), NAMES))
    given = [*signature.parameters][: len(tree.args)] + [k.arg for k in tree.keywords]
    unused = [n for n, p in signature.parameters.items() if p.default is not p.empty]
    for strange in STRANGE:
        node = ast.parse(strange, mode="eval").body
        for place in range(len(tree.args)):
            changed = copy.copy(tree)
            changed.args = [*tree.args[:place], node, *tree.args[place + 1 :]]
            yield ast.unparse(changed)
        for name in [k.arg for k in tree.keywords] + [n for n in unused if n not in given]:
            changed = copy.copy(tree)
            changed.keywords = [k for k in tree.keywords if k.arg != name]
            changed.keywords.append(ast.keyword(name, node))
            yield ast.unparse(changed)
    yield f"{call[:-1]}, unheard_of=1)"
    yield f"{ast.unparse(tree.func)}()"


_OTHERS = {
    "scalar": np.asarray(0.5),
    "cube": np.ones((2, 2, 2)),
    "booleans": np.ones((3, 4), bool),
    "ids": np.zeros(3, int),
}


def _fault(expression, arrays):
    with fl.Program() as program:
        names = {name: fl.data(name, a.shape, a.dtype) for name, a in arrays.items()}
        before = [*program.variables]
        try:
            result = eval(compile(expression, "<user>", "eval"), NAMES | names)
        except fl.Error as error:
            if error.source.file != "<user>":
                return f"blames {error.source}"
            nested = any(mark in expression.partition("(")[2] for mark in "(+-*/[.")
            return "left variables" if [*program.variables] != before and not nested else None
        except Exception as error:
            return repr(error)
        fetches = leaves(result)
        if fetches[0].is_float:
            for name in names:
                names[name].stop_gradient = False
            fl.append_backward(fl.sum(fetches[0]))
            fetches += [program.var(f"{n}@GRAD") for n in names if f"{n}@GRAD" in program.variables]
    try:
        values = run(program, arrays, fetches, training=True)
    except fl.Error as error:
        # Only a run can see that fed indices are out of range, or that a matrix is singular.
        is_fed = " is out of " in error.problem or "LinAlgError" in error.problem
        return None if is_fed else f"at run time: {error.problem}"
    for v, array in zip(fetches, values, strict=True):
        if v.dtype != array.dtype or (v.shape != array.shape and "?" not in str(v.shape)):
            return f"declared {v.type}, but gave {array.dtype}{array.shape}"


@pytest.mark.parametrize("call", CALLS)
def test_strange_arguments_are_refused_at_once_or_work(call):
    arrays = draw(CALLS[call]) | _OTHERS
    faults = {v: fault for v in _variations(call) if (fault := _fault(v, arrays))}
    assert not faults, "\n".join(f"{call}: {fault}" for call, fault in faults.items())


def test_the_sweep_reaches_every_public_op():
    swept = {call.partition("(")[0] for call in CALLS}
    assert fl.ops.PUBLIC.keys() - swept == {"is_training"}


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("sum(x, axis=2)", "Axis 2 is out of range"),
        ("sum(x, axis=(0, -2))", "twice"),
        ("mean(x, keepdim=True)", "Did you mean `keepdims`"),
        ("reshape(x, (5, -1))", "keeps the number of elements"),
        ("x @ x", "k is 4"),
        ("x[3]", "out of range"),
        ("x[x]", "must be integers"),
        ("ids ** -1", "negative power"),
        ("dropout(x, 1.5)", "at most 1"),
        ("softmax_cross_entropy(x, ids[:, None])", "no axis of 1"),
        ("squared_error(x[:, :1], x[:, 0])", "wrong pairs"),
        ("conv2d(x[None, None], ones((1, 1, 5, 5)))", "window spans 5"),
        ("conv2d(x[None, None], ones((1, 1, 2, 2)), stride=None)", "`stride`"),
        ("conv2d(x[None, None], ones((1, 2, 2, 2)))", "do not fit"),
        ("pad(ids, 1, constant_values=0.5)", "cannot hold 0.5"),
        ("einsum('ij,ij->k', x, x)", "each output axis"),
        ("top_k(x, 5)", "cannot take 5"),
        ("layers.fc(x, 3, act='rleu')", "Did you mean `relu`"),
        ("layers.fc(data('free', ('batch', 'width')), 3)", "must be a number"),
        ("layers.multi_head_attention(x[None], 3)", "does not divide"),
        ("layers.lstm(x, 3)", "time, batch, features"),
        ("optimizer.Adam(-1)", "at least 0"),
        ("optimizer.Adam(beta1=1)", "`beta1`"),
        ("optimizer.Adam(lr=0.1)", "learning_rate"),
        ("optimizer.Momentum(0.1, nesterov=0.5)", "True or False"),
        ("optimizer.SGD(x)", "float scalar"),
    ],
)
def test_the_error_says_what_is_wrong(expression, words):
    with fl.Program(), pytest.raises(fl.Error, match=words):
        eval(expression, NAMES | {"x": fl.data("x", (3, 4)), "ids": fl.data("ids", 3, "int64")})


@pytest.mark.parametrize("label", [-1, 4])
@pytest.mark.parametrize(
    "expression",
    ["softmax_cross_entropy(x, ids)", "nll_loss(x, ids)", "embedding(x.T, ids)", "one_hot(ids, 4)"],
)
def test_a_label_out_of_range_never_wraps(expression, label):
    with fl.Program() as program:
        names = {"x": fl.parameter("x", (2, 4)), "ids": fl.data("ids", 2, "int64")}
        loss = fl.sum(eval(expression, NAMES | names) * names["x"][0, 0])
    for fetch in (loss, *fl.gradients(loss, ["x"])):
        with pytest.raises(fl.RunError, match=f"{label} is out of range"):
            run(program, {"ids": [0, label]}, [fetch])


def test_a_bound_computed_from_a_size_never_wraps():
    with fl.Program() as program:
        x = fl.data("x", "time")
        mean = x[: x.shape[0] - 3].mean()
    assert run(program, {"x": [1, 3, 5, 5, 5]}, [mean]) == [2]
    with pytest.raises(fl.RunError):
        run(program, {"x": [1, 3]}, [mean])
