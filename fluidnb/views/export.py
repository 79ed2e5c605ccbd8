"""A program's graph as SVG, DOT or an HTML page. None of them needs Jupyter."""

from collections.abc import Callable
from pathlib import Path

from fluidnb import atomic
from fluidnb.program import FileError, Program
from fluidnb.views.graph.dot import to_dot
from fluidnb.views.graph.drawing import Drawing
from fluidnb.views.graph.inspector import Inspector
from fluidnb.views.page import to_page


def to_svg(program: Program) -> str:
    """The forward and backward graphs of `program`, side by side, as SVG text."""
    return Drawing(program).picture()


def to_html(program: Program) -> str:
    """The graph of `program` as one interactive page that needs no kernel and no network."""
    drawing = Drawing(program)
    return to_page(drawing, Inspector(drawing))


FORMATS: dict[str, Callable[[Program], str]] = {"svg": to_svg, "dot": to_dot, "html": to_html}


def write(path: Path, render: Callable[[str], str]) -> None:
    """Write `render(format)` to a file whose suffix names the format."""
    format = path.suffix.lower().removeprefix(".")
    if format not in FORMATS:
        raise FileError(
            f"`{path.name}` does not say which format to write.",
            "End the file's name in .svg, .dot or .html.",
        )
    text = render(format)
    try:
        atomic.write(path, text.encode())
    except OSError as cause:
        raise FileError(f"`{path}` cannot be written: {cause.strerror}.") from cause
