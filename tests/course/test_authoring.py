"""What an instructor uses to write a lesson, and what a student sees of it."""

import json
import xml.dom.minidom

import nbformat
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import fluidnb as fl
from fluidnb import cli, course
from fluidnb.course import Lesson, Wrong, expect_close, wire
from tests.course.support import grade

CHECKS = """
from fluidnb.course import Lesson, expect_close

lesson = Lesson("own", "A lesson of my own")

@lesson.criterion("triple", 1.5, "Triples")
def _(answer, random):
    x = random.normal(size=3)
    expect_close(answer.call(x), 3 * x)

@lesson.criterion("rank", 1, "Knows the rank")
def _(answer, random):
    assert answer.value() == 2, "Count the axes."
"""
CELLS = [
    "from own_checks import lesson",
    "def triple(x):\n    ### BEGIN SOLUTION\n    return x * int(open('factor.txt').read())\n"
    "    ### END SOLUTION",
    "rank = ...\n### BEGIN SOLUTION\nrank = 2\n### END SOLUTION",
    "lesson.check('rank')\n### BEGIN HIDDEN TESTS\nassert rank == 2\n### END HIDDEN TESTS",
]

plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def write_source(path, sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    cells[-1].outputs = [nbformat.v4.new_output("stream", text="the secret answer")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)


def own_lesson():
    namespace = {}
    exec(CHECKS, namespace)
    return namespace["lesson"]


@given(plain)
def test_plain_data_crosses_the_wire_unchanged(value):
    assert wire.decode(wire.encode(value)) == value


@given(arrays(st.sampled_from(["f8", ">f4", "i2", "?"]), array_shapes(min_dims=0, min_side=0)))
def test_arrays_cross_the_wire_unchanged(array):
    np.testing.assert_array_equal(wire.decode(wire.encode(array.T)), array.T, strict=True)


@pytest.mark.parametrize(
    "value",
    [
        {"code": "1 + 1"},
        {"array": "AAAAAAAAAAA=", "dtype": "O", "shape": [1]},
        {"array": "", "dtype": "f8", "shape": [10**12]},
        {"dict": [[[], 1]]},
    ],
)
def test_the_graders_side_accepts_only_data(value):
    answer = course.Answer("f", lambda _: json.dumps({"tuple": ["value", value]}))
    with pytest.raises(Wrong, match="could not be read"):
        answer.value()


@pytest.mark.parametrize(
    ("got", "hint"),
    [
        (lambda w: -w, "wrong sign"),
        (lambda w: w.T, "transposed"),
        (lambda w: w / 4, "factor of 0.25"),
        (lambda w: w[0], r"shape \(3,\)"),
        (lambda w: w * np.nan, "NaN"),
        (lambda w: np.minimum(w, 55.5), "wrong in 1 of its 6"),
        (lambda w: w + 1, "known slip"),
        (lambda w: None, "`return` missing"),
        (lambda w: [[1], [2, 3]], "differ in shape"),
    ],
)
def test_a_hint_names_the_mistake(got, hint):
    wanted = np.arange(1.0, 7).reshape(2, 3) * 11
    with pytest.raises(Wrong, match=hint):
        expect_close(got(wanted), wanted, mistakes={"A known slip.": wanted + 1})


def test_a_hint_never_gives_a_single_number_away():
    with pytest.raises(Wrong) as wrong:
        expect_close(1.0, 4.0)
    assert not any(c.isdigit() for c in wrong.value.hint)


def test_a_check_finds_the_answer_among_the_callers_globals_and_the_card_adds_up():
    namespace = {"lesson": own_lesson(), "triple": lambda x: 3 * x}
    card = eval("lesson.score_card()", namespace)
    assert (card.score, card.max_score) == (1.5, 2.5)
    assert [result.status for result in card.results] == ["correct", "missing_cell"]
    assert "1.5 of 2.5 points" in card._repr_html_()
    assert eval("lesson.check('triple')", namespace)._repr_mimebundle_()["text/plain"] == "1.5"


def test_a_students_error_stays_text_in_the_card():
    def triple(x):
        raise ValueError("<script>alert(1)</script>")

    html = own_lesson().check("triple", {"triple": triple})._repr_mimebundle_()["text/html"]
    assert "<script>" not in html and "&lt;script&gt;" in html


def test_an_authors_mistakes_are_errors():
    lesson = Lesson("own")
    with pytest.raises(fl.Error, match="positive number"):
        lesson.criterion("f", 0, "Free")
    with pytest.raises(fl.Error, match="named after"):
        lesson.criterion("two words", 1, "Claim")
    for _ in range(2):  # as when the cell is run again
        lesson.criterion("value", 1, "Is one")(lambda answer, random: answer.value() == 1)
    assert lesson.points("value") == 1
    with pytest.raises(fl.Error, match="returned a value"):
        lesson.check("value", {"value": 2})
    with pytest.raises(fl.Error, match="Did you mean `value`"):
        lesson.check("valeu")
    with pytest.raises(fl.Error, match="Did you mean `08-rnn`"):
        course.lesson("8-rnn")


def test_an_own_lesson_is_handed_out_and_graded(tmp_path):
    source, checks, data = (tmp_path / n for n in ("week1.ipynb", "own_checks.py", "factor.txt"))
    write_source(source, CELLS)
    checks.write_text(CHECKS)
    data.write_text("3")
    for options in ([], ["--solutions"]):
        cli.main(["course", str(tmp_path / "class"), "--source", str(source), *options])
    blank = (tmp_path / "class/week1.ipynb").read_text()
    assert not any(secret in blank for secret in ("factor.txt", "= 2", "secret answer"))
    assert "raises-exception" in blank
    assert {row["status"] for row in grade(tmp_path).values()} == {"unknown_lesson"}
    rows = grade(tmp_path, "--checks", checks, "--include", checks, "--include", data)
    found = [(rows[n]["score"], rows[n]["status"]) for n in ("week1.ipynb", "week1-solved.ipynb")]
    assert found == [("0", "ok"), ("2.5", "ok")]


@pytest.mark.parametrize("cell", ["### BEGIN SOLUTION\nx = 1", "x = 1\n### END SOLUTION"])
def test_a_source_with_an_unpaired_marker_is_not_handed_out(cell, tmp_path, capsys):
    write_source(tmp_path / "a.ipynb", [cell])
    assert cli.main(["course", str(tmp_path / "out"), "--source", str(tmp_path / "a.ipynb")]) == 1
    assert "SOLUTION" in capsys.readouterr().err and not (tmp_path / "out").exists()


@given(arrays(float, 5, elements=st.floats(width=32)), st.sampled_from(["", "x", "y", "xy"]))
def test_pictures_are_valid_svg_for_any_values(values, log):
    curves = {"<b>&": values}
    for picture in (course.plot(values[::-1], curves, title="<", log=log), course.images(curves)):
        xml.dom.minidom.parseString(picture.svg)
        assert "nan" not in picture.svg.split("data:image")[0]
