"""Writing SVG and HTML. All text goes through here, so a name is never taken for markup."""

import html
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from unicodedata import combining, east_asian_width

import numpy as np

from fluidnb import assets

# XML has no way to write these, not even as references.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# A name in a sentence. It may hold backticks itself, so it ends only where a word does.
QUOTED = re.compile(r"`([^\n]+?)`(?![\w`])")
_ADVANCE = 0.605  # of a monospace glyph, in ems


def writable(text: str) -> str:
    return _UNWRITABLE.sub("\ufffd", text)


def escape(text: str) -> str:
    return html.escape(writable(text))


def tag(name: str, inside: str = "", /, **attributes: object) -> str:
    """An element around markup. `class_` and `data_node` become `class` and `data-node`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return f"<{name}{written}>{inside}</{name}>"


def text(words: str, x: float | str, y: float, style: str | None = None) -> str:
    return tag("text", escape(words), x=x, y=y, class_=style)


def document(inside: str, width: float, height: float, *sheets: str) -> str:
    """A whole SVG file, in the light theme, with its style sheets in it."""
    css = re.sub(r"/\*.*?\*/|\n\s*", "", style_sheet("theme.css", *sheets), flags=re.DOTALL)
    paper = tag("rect", width="100%", height="100%", class_="paper")
    return tag(
        "svg",
        tag("style", css) + paper + inside,
        xmlns="http://www.w3.org/2000/svg",
        width=round(width),
        height=round(height),
        viewBox=f"0 0 {round(width)} {round(height)}",
        class_="fl",
    )


def style_sheet(*names: str) -> str:
    return "".join(map(assets.widget_file, names))


def prose(sentence: str) -> str:
    """HTML for one of our sentences, which quote names in backticks."""
    return QUOTED.sub(r"<code>\1</code>", escape(sentence))


def listing(lines: Iterable[str], style: str | None = None) -> str:
    """Code for a narrow column: a long line wraps after a bracket, and hangs under its start."""
    rows = (tag("div", re.sub(r"\((?!\))|\)(?=\.)", r"\g<0><wbr>", escape(line))) for line in lines)
    return tag("pre", "\n".join(rows), class_=style)


def button(
    inside: str,
    *,
    sets: Mapping[str, object] | None = None,
    asks: Sequence[object] | None = None,
    **attributes: object,
) -> str:
    """A button that sets its view's traits, or asks it a question."""
    actions = {"data_set": sets and json.dumps(sets), "data_ask": asks and json.dumps(asks)}
    return tag("button", inside, type="button", **actions, **attributes)


def _value(value: object) -> str:
    return f"{round(value, 1):.10g}" if isinstance(value, float) else escape(str(value))


def text_width(words: str, size: float) -> float:
    """The width in a monospace font, so that no layout depends on which fonts are installed."""
    if words.isascii():
        return len(words) * _ADVANCE * size
    wide = sum(east_asian_width(c) in "WF" for c in words)
    return (
        wide + _ADVANCE * sum(east_asian_width(c) not in "WF" and not combining(c) for c in words)
    ) * size


def shorten(words: str, limit: int = 30) -> str:
    """At most `limit` characters; both ends stay, since names differ at either."""
    half = (limit - 1) // 2
    return words if len(words) <= limit else f"{words[:half]}…{words[-half:]}"


def number(value: float) -> str:
    if not np.isfinite(value):
        return "NaN" if np.isnan(value) else "Inf" if value > 0 else "-Inf"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.3g}")
