"""Completion offers the public names and no others, and `help()` is of use on each."""

import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fluidnb as fl

MODULES = (fl, fl.layers, fl.optimizer, fl.initializers, fl.linalg, fl.registry)
CLASSES = (fl.Program, fl.Block, fl.Operator, fl.Variable, fl.optimizer.Optimizer)
OBVIOUS = {"self", "x", "a", "b", "_", "__", "random", "shape"}  # operands; an initializer's two


def public(owner):
    return {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}


def explained(function):
    """The arguments that the help names, and all that there are."""
    arguments = inspect.signature(function).parameters.keys() - OBVIOUS
    return arguments & {*re.findall(r"\w+", inspect.getdoc(function))}, arguments


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_a_module_offers_only_its_own_names_and_each_has_help(module):
    for name, value in public(module).items():
        if isinstance(value, dict):  # the registry's tables
            continue
        assert (inspect.getmodule(value).__name__).startswith("fluidnb"), name
        assert inspect.getdoc(value), name
        if inspect.isroutine(value):
            named, arguments = explained(value)
            assert named == arguments, name
            assert "xp" not in inspect.signature(value).parameters, name


@pytest.mark.parametrize("owner", CLASSES, ids=lambda owner: owner.__name__)
def test_each_member_has_help(owner):
    for name, value in public(owner).items():
        if inspect.isroutine(value) or inspect.isdatadescriptor(value):
            assert inspect.getdoc(value), name


@pytest.mark.parametrize("name", sorted({*fl.optimizer.__all__} - {"Optimizer"}))
def test_an_optimizers_help_explains_its_settings(name):
    named, settings = explained(getattr(fl.optimizer, name))
    assert named == settings > {"learning_rate"}


def test_help_shows_an_op_as_it_is_called():
    @fl.op
    def scaled(xp, x, *, by, shift=0):
        """x times a number"""
        return x * by + shift

    for function, words in (
        (scaled, "scaled(x, by, shift=0)\n    x times a number"),
        (fl.sum, "sum(x, axis=None, keepdims: bool = False)"),
        (fl.Variable.mean, "keepdims: Whether the reduced axes stay"),
        (fl.layers.gru, "lengths: Each row's"),
    ):
        assert words in pydoc.plain(pydoc.render_doc(function))


def test_a_type_checker_knows_every_name(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import fluidnb as fl", *(f"fl.{name}" for name in dir(fl))]
    lines += [
        f"fl.{m}.{n}" for m in ("layers", "optimizer", "linalg") for n in public(getattr(fl, m))
    ]
    lines += ["y: fl.Variable = fl.top_k(fl.layers.fc(fl.tanh(1), 2), 2)[0]", "fl.tanh(y, y)"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--config-file=",
        "--follow-imports=silent",
    ]
    command += [f"--cache-dir={tmp_path}", str(tmp_path / "user.py")]
    found = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(fl.__file__).parents[1]
    )
    (error,) = re.findall(r"error: .*", found.stdout)
    assert 'Too many arguments for "tanh"' in error
