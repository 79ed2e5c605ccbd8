import pytest

import fluidnb as fl
from fluidnb import assets
from fluidnb.cli import TOUR, main
from tests.views import models


@pytest.fixture
def saved(tmp_path):
    loss, _ = models.hostile()
    fl.append_backward(loss)
    fl.save(loss.program, tmp_path / "model.fluid")
    return tmp_path / "model.fluid"


@pytest.mark.parametrize(
    ("suffix", "start"), [("svg", "<svg"), ("dot", "digraph"), ("HTML", "<!doc")]
)
def test_show_writes_the_format_that_the_name_asks_for(saved, suffix, start):
    output = saved.with_suffix(f".{suffix}")
    assert main(["show", str(saved), "-o", str(output)]) == 0
    text = output.read_text(encoding="utf-8")
    assert text.startswith(start) and "multiply_grad" in text


def test_show_writes_a_page_beside_the_file_by_default(saved, capsys):
    assert main(["show", str(saved)]) == 0
    assert capsys.readouterr().out.strip() == f"{saved}.html"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.fluid"], "missing.fluid"),
        (["model.fluid", "-o", "out.png"], ".svg, .dot or .html"),
        (["model.fluid", "-o", "nowhere/out.svg"], "cannot be written"),
        (["model.fluid", "-o", "model.fluid"], "would overwrite"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(saved, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(saved.parent)
    assert main(["show", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_tour_is_copied_once_and_edits_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jupyterlab.labapp.main", lambda options: None)
    command, tour = ["lab", "--dir", str(tmp_path / "new")], tmp_path / "new" / TOUR
    assert main(command) == 0
    assert tour.read_bytes() == (assets.folder("notebooks") / "tour.ipynb").read_bytes()
    tour.write_text("mine")
    assert main(command) == 0 and tour.read_text() == "mine"


def test_lab_says_how_to_name_a_folder(capsys):
    assert main(["lab", "lessons"]) == 1
    assert "--dir" in capsys.readouterr().err
