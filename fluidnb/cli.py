"""The `fluidnb` command. Each subcommand is a function, and a few lines in `_parser`."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from fluidnb import __version__, assets
from fluidnb.course import commands as course
from fluidnb.importers import open_program
from fluidnb.program import Error, FileError


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and arguments.run is not lab:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.rest = rest
    try:
        arguments.run(arguments)
    except Error as error:
        print(f"fluidnb: {error.problem} {error.remedy}".rstrip(), file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fluidnb", description="Graphs and their gradients.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    command = commands.add_parser(
        "lab",
        help="open the tour in JupyterLab",
        epilog="Other options, such as --no-browser or --port=8899, go to JupyterLab.",
        allow_abbrev=False,
    )
    command.add_argument(
        "--dir", type=Path, default=Path(), help="where your copy of the tour goes"
    )
    command.set_defaults(run=lab)

    command = commands.add_parser("show", help="draw a saved program")
    command.add_argument("file", type=Path, help="a file that fl.save wrote, or a .pdmodel")
    command.add_argument(
        "-o", "--output", type=Path, help="a .svg, .dot or .html file (default: FILE.html)"
    )
    command.set_defaults(run=show)

    course.register(commands)
    return parser


def lab(arguments: argparse.Namespace) -> None:
    tour = copy_tour(arguments.dir)
    from jupyterlab.labapp import main as jupyterlab

    os.chdir(tour.parent)
    jupyterlab([f"--LabApp.default_url=/lab/tree/{tour.name}", *arguments.rest])  # type: ignore[no-untyped-call]


def copy_tour(folder: Path) -> Path:
    """The user's own copy of the tour. One that is already there is left as it is."""
    tour = folder.resolve() / "fluidnb-tour.ipynb"
    try:
        if not tour.exists():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(assets.folder("notebooks") / "tour.ipynb", tour)
    except OSError as cause:
        raise FileError(
            f"The tour cannot be copied to `{tour}`: {cause.strerror}.",
            "Choose another folder with --dir.",
        ) from cause
    return tour


def show(arguments: argparse.Namespace) -> None:
    from fluidnb.views import export

    program = open_program(arguments.file)
    output = arguments.output or arguments.file.with_name(f"{arguments.file.name}.html")
    if output.exists() and output.samefile(arguments.file):
        raise FileError(f"The picture would overwrite the program in `{output}`.")
    export.write(output, lambda format: export.FORMATS[format](program))
    print(output)


if __name__ == "__main__":
    sys.exit(main())
