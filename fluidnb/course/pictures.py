"""Two pictures for lessons, so that they need no plotting library: curves, and rows of images."""

import base64
import math
from collections.abc import Mapping
from itertools import cycle, groupby
from typing import Any

import numpy as np

from fluidnb.program import Array, Error

_WIDTH, _HEIGHT, _LEFT, _TOP, _PLOT_WIDTH, _PLOT_HEIGHT = 700, 280, 56, 28, 460, 210
_STROKES = [
    *(("#1f83d6", None), ("#e57a14", "7 3"), ("#00a37a", "2 3")),
    *(("#c866a8", "9 3 2 3"), ("#555b63", "4 4")),
]


class Picture:
    def __init__(self, inside: str, width: float, height: float, description: str) -> None:
        from fluidnb.views.markup import document, tag

        self.svg = document(tag("g", inside, class_="fl-chart"), width, height, "charts.css")
        self.description = description

    def __repr__(self) -> str:
        return f"<Picture: {self.description}>"

    def _repr_html_(self) -> str:
        from fluidnb.views.markup import escape

        data = base64.b64encode(self.svg.encode()).decode()
        return f'<img alt="{escape(self.description)}" src="data:image/svg+xml;base64,{data}">'


class _Axis:
    def __init__(self, values: Array, is_log: bool) -> None:
        self.is_log = is_log
        known = self._scaled(values)
        known = known[np.isfinite(known)]
        low, high = (known.min(), known.max()) if known.size else (0, 0)
        rough = (high - low or abs(high) or 1) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * m for m in (1, 2, 5, 10) if unit * m >= rough)
        step = max(step, 1) if is_log else step
        first = math.floor(low / step + 1e-9)
        self.ticks = step * np.arange(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)

    def _scaled(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.log10(values) if self.is_log else values

    def fractions(self, values: Array) -> Array:
        return np.asarray((self._scaled(values) - self.ticks[0]) / np.ptp(self.ticks))

    def labels(self) -> list[tuple[float, str]]:
        words = [(f"1e{t:.0f}" if t else "1") if self.is_log else f"{t:.4g}" for t in self.ticks]
        return [(i / (len(words) - 1), word) for i, word in enumerate(words)]


def plot(
    x: Any, curves: Mapping[str, Any], *, title: str = "", xlabel: str = "", log: str = ""
) -> Picture:
    """A line chart of `curves`, which maps each name to a value for each `x`.

    `log` is "x", "y" or "xy", for logarithmic axes. A value that cannot be drawn leaves a gap.
    """
    from fluidnb.views.markup import shorten, tag, text

    x, lines = np.asarray(x, float), {name: np.asarray(y, float) for name, y in curves.items()}
    if x.ndim != 1 or not lines or any(y.shape != x.shape for y in lines.values()):
        shapes = (
            ", ".join(f"`{name}` has {y.shape}" for name, y in lines.items()) or "there is none"
        )
        raise Error(f"Each curve needs a value for each x: x has shape {x.shape}, and {shapes}.")
    across, up = _Axis(x, "x" in log), _Axis(np.concatenate([*lines.values()]), "y" in log)
    right, bottom = _LEFT + _PLOT_WIDTH, _TOP + _PLOT_HEIGHT
    parts = [text(title, _LEFT, 16, "name"), text(xlabel, (_LEFT + right) / 2, 272, "middle")]
    for fraction, words in across.labels():
        at = _LEFT + fraction * _PLOT_WIDTH
        parts += [tag("path", d=f"M{at:.1f} {_TOP}V{bottom}", class_="grid")]
        parts += [text(words, at, bottom + 15, "middle")]
    for fraction, words in up.labels():
        at = bottom - fraction * _PLOT_HEIGHT
        parts += [tag("path", d=f"M{_LEFT} {at:.1f}H{right}", class_="grid")]
        parts += [text(words, _LEFT - 6, at + 3, "end")]
    for row, ((name, y), (colour, dashes)) in enumerate(zip(lines.items(), cycle(_STROKES))):
        xs, ys = _LEFT + across.fractions(x) * _PLOT_WIDTH, bottom - up.fractions(y) * _PLOT_HEIGHT
        shown = np.isfinite(xs) & np.isfinite(ys)
        points = [f"{xs[i]:.1f} {ys[i]:.1f}" if shown[i] else "" for i in range(len(x))]
        path = "".join(f"M{'L'.join(run)}h0" for drawn, run in groupby(points, bool) if drawn)
        path += f"M{right + 14} {_TOP + 6 + 18 * row}h22"  # its sample in the key
        parts.append(tag("path", d=path, class_="line", stroke=colour, stroke_dasharray=dashes))
        parts.append(text(shorten(str(name), 22), right + 42, _TOP + 9 + 18 * row))
    return Picture("".join(parts), _WIDTH, _HEIGHT, title or ", ".join(map(str, lines)))


def images(arrays: Mapping[Any, Any], size: int = 96) -> Picture:
    """A heat map, `size` pixels wide and on its own scale, for each title and array in `arrays`."""
    from fluidnb.views import charts
    from fluidnb.views.markup import shorten, text

    parts, across = [], max(_WIDTH // (size + 14), 1)
    for place, (name, array) in enumerate(arrays.items()):
        left, top = 8 + place % across * (size + 14), 4 + place // across * (size + 26)
        chart = charts.heat_map("", array, size)
        # The chart's own title line, with its colour key, is cropped away.
        box = f"0 {charts.CAPTION} {size} {size}"
        frame = f'<svg x="{left}" y="{top + 18}" width="{size}" height="{size}" viewBox="{box}">'
        parts += [text(shorten(str(name), size // 6), left, top + 12, "name")]
        parts += [frame, chart.at(0, 0, size), "</svg>"]
    width, rows = min(len(arrays), across) * (size + 14) + 2, math.ceil(len(arrays) / across)
    return Picture("".join(parts), width, rows * (size + 26) + 4, ", ".join(map(str, arrays)))
