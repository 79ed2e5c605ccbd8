import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_of_ops_and_the_type_stub_are_up_to_date():
    script = runpy.run_path(str(DOCS / "generate_ops.py"))
    for path, wanted in ((script["PAGE"], script["page"]()), (script["STUB"], script["stub"]())):
        assert path.read_text("utf-8") == wanted, "Run `python docs/generate_ops.py`."
