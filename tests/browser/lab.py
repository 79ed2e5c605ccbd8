"""A private JupyterLab on this machine, and a notebook in it that Chromium drives."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import nbformat

ROOT = Path(__file__).parents[2]
PRELUDE = "import numpy as np, fluidnb as fl\nfrom tests.views import models"
_NOTEBOOK = "window.jupyterapp.shell.currentWidget"


class Server(NamedTuple):
    url: str
    token: str
    folder: Path


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def serve(home):
    """Run `fluidnb lab` with settings of its own, which keep it off the network."""
    folder, token = home / "notebooks", secrets.token_hex()
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(home / name) for name in places}
    options = [
        *("--no-browser", "--ip=127.0.0.1", "--port=0", "--allow-root", "--expose-app-in-browser"),
        f"--IdentityProvider.token={token}",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    settings = home / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command = [sys.executable, "-m", "fluidnb.cli", "lab", "--dir", str(folder), *options]
    with (home / "server.log").open("w") as log:
        process = subprocess.Popen(
            command, env=environment | {"PYTHONPATH": str(ROOT)}, stdout=log, stderr=log
        )
    try:
        info = home / "JUPYTER_RUNTIME_DIR" / f"jpserver-{process.pid}.json"
        deadline = time.monotonic() + 90
        while not (info.exists() and info.stat().st_size):
            assert process.poll() is None, (home / "server.log").read_text()
            assert time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.1)
        yield Server(json.loads(info.read_text())["url"], token, folder)
    finally:
        process.terminate()
        process.wait(30)


class Notebook:
    """One browser tab. `problems` collects console errors and requests to other hosts."""

    def __init__(self, browser, server, name="scratch.ipynb", width=1300, height=1300, app="lab"):
        self.server, self.path = server, server.folder / name
        if not self.path.exists():
            kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
            nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": kernel}), self.path)
        self.context = browser.new_context(viewport={"width": width, "height": height})
        self.page = page = self.context.new_page()
        self.problems = []
        page.on("console", lambda m: m.type == "error" and self.problems.append(m.text))
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.on("request", self._note_request)
        route = f"doc/workspaces/{self.path.stem}/tree" if app == "lab" else "notebooks"
        page.goto(f"{server.url}{route}/{name}?token={server.token}")
        self.wait_for_kernel()
        page.evaluate("window.jupyterapp.shell.collapseLeft()")

    def _note_request(self, request):
        if not request.url.startswith((self.server.url, "blob:", "data:")):
            self.problems.append(f"fetched {request.url}")

    def wait_for_kernel(self):
        status = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
        self.page.wait_for_function(f"{status} === 'idle'", timeout=90_000)

    def command(self, name, **arguments):
        call = "async ([name, given]) => { await window.jupyterapp.commands.execute(name, given) }"
        self.page.evaluate(call, [name, arguments])

    def write(self, code, keep=False):
        """Make a cell with this code the active one; without `keep`, the only one."""
        self.page.evaluate(
            f"""([source, keep]) => {{
                const notebook = {_NOTEBOOK}.content, cells = notebook.model.sharedModel;
                cells.addCell({{cell_type: "code", source, metadata: {{trusted: true}}}});
                if (!keep) cells.deleteCellRange(0, cells.cells.length - 1);
                notebook.activeCellIndex = cells.cells.length - 1;
            }}""",
            [code, keep],
        )

    def run(self, code, keep=False):
        """Run code in a cell, and return that cell's views."""
        self.write(code, keep)
        self.command("notebook:run-cell")
        outputs = self.page.evaluate(f"{_NOTEBOOK}.content.activeCell.model.outputs.toJSON()")
        for output in outputs:
            assert output["output_type"] != "error", "\n".join(output["traceback"][-3:])
        return self.page.locator(".jp-CodeCell").last.locator(".fl-view")

    def value(self, expression):
        """A Python expression's value, by way of JSON. The kernel takes messages in order."""
        reply = self.page.evaluate(
            f"""async (value) => {{
                const kernel = {_NOTEBOOK}.sessionContext.session.kernel;
                const request = {{code: "", silent: true, user_expressions: {{value}}}};
                return (await kernel.requestExecute(request).done).content.user_expressions.value;
            }}""",
            f"__import__('json').dumps({expression}).encode().hex()",
        )
        assert reply["status"] == "ok", reply
        return json.loads(bytes.fromhex(reply["data"]["text/plain"].strip("'")))

    def expect(self, expression, wanted):
        """Wait until Python has heard from the browser."""
        deadline = time.monotonic() + 15
        while (found := self.value(expression)) != wanted and time.monotonic() < deadline:
            time.sleep(0.05)
        assert found == wanted

    def restart(self):
        self.page.evaluate(f"{_NOTEBOOK}.sessionContext.restartKernel()")
        self.wait_for_kernel()

    def reload(self):
        self.save()
        self.page.reload()
        self.wait_for_kernel()

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(
            f'body[data-jp-theme-name="JupyterLab {name}"]', state="attached"
        )
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def save(self):
        self.page.evaluate(f"{_NOTEBOOK}.context.save()")
        return nbformat.read(self.path, 4)
