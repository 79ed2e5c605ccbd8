"""Finding things in a view."""

import re

import pytest

MARKS = [pytest.mark.browser, pytest.mark.xdist_group("browser")]


def node(view, title):
    exactly = re.compile(f"^{re.escape(title)}$")
    return view.locator(".node").filter(has=view.page.locator(".title", has_text=exactly))


def lit(view, how):
    """The titles of the nodes that are "selected", "twin", "read" or "current"."""
    return view.locator(f".node.{how} > .title")


def press(view, name):
    view.get_by_role("button", name=name, exact=True).click()
