"""Where the files that are not Python lie: `kernels/`, `widgets/` and `notebooks/`."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def folder(name: str) -> Path:
    """An asset folder: inside the package for a wheel, beside it in a checkout."""
    packed = _PACKAGE / "_assets"
    return (packed if packed.is_dir() else _PACKAGE.parent) / name


def widget_file(name: str) -> str:
    return (folder("widgets") / name).read_text(encoding="utf-8")
