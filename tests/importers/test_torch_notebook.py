"""The how-to notebook finds what its text says that it finds."""

import nbformat

from fluidnb import assets
from tests.importers.support import kinds


def test_the_notebook_runs():
    names = {}
    for cell in nbformat.read(assets.folder("notebooks") / "pytorch.ipynb", 4).cells:
        if cell.cell_type == "code":
            assert not cell.outputs
            exec(cell.source, names)
    workbench = names["workbench"]
    assert kinds(workbench.report) == ["wrong_gradient"]
    assert workbench.report.findings[0].op.type == "Swish"
    assert "lstm/layer0/forget_gate" in workbench.stepper.variables
    assert not names["mended"].findings
    assert [(f.op.type, f.step) for f in names["spoilt"].findings] == [("log", 37)]
    assert kinds(names["miswired"]) == ["double_softmax", "cut_gradient"]
