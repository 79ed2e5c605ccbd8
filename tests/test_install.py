"""The wheel, built from the sdist, in a new environment with nothing else on the PATH."""

import csv
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser import lab

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
MODEL = """
import fluidnb as fl
from fluidnb import course

with fl.Program() as program:
    loss = fl.sum(fl.tanh(fl.parameter("w", (3,))))
fl.append_backward(loss)
fl.save(program, "mon modèle.fluidnb")
ok: bool = fl.check_gradients(loss).ok
score: float = course.lesson("08-rnn").score_card().score
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def scripts(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install") / "Zoë env"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [folder / "bin/python", "-I", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, "--only-binary=:all:", wheel], check=True)
    return folder / "bin"


@pytest.fixture
def start(scripts, tmp_path):
    """Starts a command as a user who has no Graphviz, Node or compiler."""
    (home := tmp_path / "mes cours, été").mkdir()
    environment = {"PATH": str(scripts), "HOME": str(home), "JUPYTER_RUNTIME_DIR": str(home)}

    def start(*command):
        return subprocess.Popen(command, cwd=home, env=environment)

    start.home = home
    return start


def test_the_wheel_holds_the_package_and_its_assets_and_nothing_else(wheel):
    def files(folder):
        found = (path for path in (ROOT / folder).rglob("*") if path.is_file())
        names = (path.relative_to(ROOT).as_posix() for path in found)
        return {name for name in names if "/." not in name and "__pycache__" not in name}

    assets = {f"fluidnb/_assets/{n}" for f in ("kernels", "notebooks", "widgets") for n in files(f)}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == files("fluidnb") | assets


def test_course_grade_and_show_work(start):
    (start.home / "model.py").write_text(MODEL, encoding="utf-8")
    for command in (
        ["fluidnb", "course", "lessons", "--solutions"],
        ["fluidnb", "grade", "lessons", "--csv", "grades.csv"],
        ["python", "model.py"],
        ["fluidnb", "show", "mon modèle.fluidnb"],
        ["fluidnb", "show", "mon modèle.fluidnb", "-o", "graph.svg"],
        ["fluidnb", "show", "mon modèle.fluidnb", "-o", "graph.dot"],
    ):
        assert start(*command).wait(300) == 0, command
    rows = list(csv.DictReader((start.home / "grades.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["score"] == row["max_score"], row["status"]) for row in rows] == [
        (True, "ok")
    ] * 10
    for picture in ("mon modèle.fluidnb.html", "graph.svg", "graph.dot"):
        assert "tanh_grad" in (start.home / picture).read_text("utf-8")


def test_a_users_mypy_sees_the_types(scripts, tmp_path):
    (tmp_path / "model.py").write_text(MODEL + "wrong: int = loss.name\n", encoding="utf-8")
    command = [sys.executable, "-I", "-m", "mypy", "--strict", "model.py"]
    command += ["--python-executable", scripts / "python"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert 'expression has type "str"' in done.stdout and "Found 1 error" in done.stdout, (
        done.stdout
    )


def test_lab_opens_the_tour_to_its_user_alone_and_the_tour_runs(start):
    server = start(
        *("fluidnb", "lab", "--no-browser", "--port=0", "--allow-root", "--expose-app-in-browser"),
        "--LabApp.news_url=",  # these three keep it off the network
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    )
    try:
        # The page that JupyterLab would have opened in the user's browser.
        opener, deadline = start.home / f"jpserver-{server.pid}-open.html", time.monotonic() + 120
        while not (opener.exists() and opener.stat().st_size):
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        facts = json.loads((start.home / f"jpserver-{server.pid}.json").read_text())
        assert facts["hostname"] == "localhost" and facts["token"]
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=lab.chromium()).new_page()
            page.set_viewport_size({"width": 1300, "height": 900})
            page.set_default_timeout(120_000)
            page.goto(opener.as_uri())
            page.get_by_role("heading", name="A tour of fluidnb").wait_for()
            notebook = "window.jupyterapp.shell.currentWidget"
            page.wait_for_function(f"{notebook}.sessionContext.session?.kernel?.status === 'idle'")
            page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells').then()")
            cells = page.evaluate(f"{notebook}.content.model.toJSON().cells")
            outputs = [output for cell in cells for output in cell.get("outputs", ())]
            assert [output for output in outputs if output["output_type"] == "error"] == []
            assert "Held-out accuracy: 9" in json.dumps(outputs)
            expect(page.locator(".fl-view").locator("visible=true").first).to_be_visible(
                timeout=60_000
            )
    finally:
        server.terminate()
        server.wait(30)
