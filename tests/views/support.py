"""Reading what a view drew."""

import html
import re
from itertools import combinations
from xml.etree import ElementTree

import fluidnb as fl
from fluidnb.views.graph.drawing import Drawing


def texts(svg):
    """The words of a picture, which must be well-formed XML."""
    found = ElementTree.fromstring(svg).iter()
    return [e.text for e in found if e.tag.endswith(("}text", "}title")) and e.text]


def words(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def drawn(loss, folds=None):
    fl.append_backward(loss)
    return Drawing(loss.program, folds)


def titles(scene, lane, *styles):
    return [n.title for n in scene.nodes if n.lane == lane and n.style in (styles or ("op",))]


def node(scene, title):
    return next(n for n in scene.nodes if n.title == title)


def assert_tidy(scene):
    """Nothing overlaps or leaves the picture, and no arrow runs down through a box."""
    for n in scene.nodes:
        assert 0 <= n.x <= scene.width - n.width and 0 <= n.y <= scene.height - n.height, n.title
    boxes = [n for n in scene.nodes if n.style not in ("frame", "badge", "inner")]
    for a, b in combinations(boxes, 2):
        across = min(a.x + a.width, b.x + b.width) - max(a.x, b.x)
        down = min(a.y + a.height, b.y + b.height) - max(a.y, b.y)
        assert min(across, down) <= 0, f"{a.title} overlaps {b.title}"
    for arrow in (arrow for arrow in scene.arrows if arrow.style == "flow"):
        for x, y in arrow.route[1:-1]:
            for n in boxes:
                is_inside = n.x < x < n.x + n.width and n.y + 1 < y < n.y + n.height - 1
                assert not is_inside, f"an arrow to {arrow.target.title} crosses {n.title}"


def ask(view, question, *details):
    """Do what the browser does on a click, and return the answer."""
    sent = []
    view.send = lambda content, buffers=None: sent.append((content["answer"], buffers))
    view._handle_custom_msg({"id": 0, "question": question, "details": details}, [])
    answer, buffers = sent[0]
    return buffers or answer
