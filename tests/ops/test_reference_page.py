import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_of_ops_is_up_to_date():
    wanted = runpy.run_path(str(DOCS / "generate_ops.py"))["page"]()
    assert (DOCS / "ops.md").read_text("utf-8") == wanted, "Run `python docs/generate_ops.py`."
