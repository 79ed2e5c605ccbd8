"""Reading Paddle Fluid programs, with no Paddle installed.

`reading` turns the files into plain descriptions, and `translating` turns those into a program,
with the rules in `rules`, `images` and `blocks`.
"""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from fluidnb.importers.paddle import reading
from fluidnb.importers.paddle.translating import translate
from fluidnb.program import FileError, Program
from fluidnb.storage import load
from fluidnb.storage.files import as_path


def from_paddle(
    model_path: str | os.PathLike[str], params_path: str | os.PathLike[str] | None = None
) -> Program:
    """Read a `.pdmodel` or `__model__` and its parameters, as our ops under Paddle's names.

    `params_path` is a combined file, or a folder with a file for each variable. By default it is
    the one beside the model. An op that has no translation still draws, but cannot run.
    """
    path = _model_file(as_path(model_path))
    model = reading.read_model(path)
    params = _params_beside(path) if params_path is None else as_path(params_path)
    if params is None and model.weights:
        raise FileError(
            f"{path} has {len(model.weights)} weight(s), but no parameter file lies beside it.",
            "Pass its .pdiparams file as the second argument.",
        )
    return translate(model, reading.read_weights(model, params) if params else {})


def open_program(path: str | os.PathLike[str]) -> Program:
    """A saved program or a Paddle model, to draw. A Paddle model's weights are NaN."""
    path = _model_file(as_path(path))
    if path.suffix not in (".pdmodel", ".json") and path.name != "__model__":
        return load(path)
    model = reading.read_model(path)
    blanks = {
        weight.name: np.broadcast_to(
            np.array(np.nan if dtype.kind == "f" else 0, dtype), weight.dims
        )
        for weight in model.weights
        if (dtype := weight.dtype) is not None
    }
    return translate(model, blanks)


def _model_file(path: Path) -> Path:
    return path / "__model__" if os.path.isdir(path) else path


def _params_beside(model: Path) -> Path | None:
    for name in (f"{model.stem}.pdiparams", "__params__"):
        if os.path.isfile(path := model.with_name(name)):
            return path
    return model.parent if model.name == "__model__" else None
