"""Cells that run again, in a real kernel."""

import ast
import gc
import weakref

import pytest
from jupyter_client.manager import start_new_kernel

import fluidnb as fl
from tests.browser.lab import PRELUDE, ROOT
from tests.views import models

pytestmark = pytest.mark.xdist_group("kernel")

CENSUS = """
import gc, comm, ipywidgets
def census():
    gc.collect()
    kinds = fl.Program, fl.debugger.Trace, fl.debugger.Report, ipywidgets.Widget
    counts = [sum(issubclass(type(x), kind) for x in gc.get_objects()) for kind in kinds]
    hooks = get_ipython().events.callbacks["post_run_cell"]
    return [*counts, len(comm.get_comm_manager().comms), len(hooks)]
"""


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, code, value="None", **metadata):
        """Run a cell as a front end would, and return an expression's value."""
        content = {"code": code, "silent": False, "user_expressions": {"value": value}}
        request = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(request)
        messages = iter(lambda: self.client.get_shell_msg(timeout=120), None)
        reply = next(m["content"] for m in messages if m["msg_type"] == "execute_reply")
        assert reply["status"] == "ok", reply
        return ast.literal_eval(reply["user_expressions"]["value"]["data"]["text/plain"])


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel(cwd=ROOT, extra_arguments=["--HistoryManager.enabled=False"])
    kernel = Kernel(client)
    kernel.run(PRELUDE + CENSUS)
    yield kernel
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("code", "metadata"),
    [
        ("models.mlp()[0].program", {"cellId": "program"}),
        ("fl.trace(*models.rnn())", {}),
        ("display(fl.check_gradients(*models.mlp()), fl.views.Builder())", {}),
        ("bench = fl.debug(*models.rnn())\nbench", {"cellId": "bench"}),
        ("fl.debug(*models.rnn()).report.ok", {}),
        ("fl.views.GraphView(models.mlp()[0], live=True)", {"cellId": "live"}),
    ],
)
def test_a_cell_that_runs_again_leaves_nothing_behind(kernel, code, metadata):
    for _ in range(3):  # IPython keeps the last three results as _, __ and ___
        kernel.run(code, **metadata)
    assert kernel.run(code, "census()", **metadata) == kernel.run(code, "census()", **metadata)


def test_a_view_lives_while_any_cell_shows_it(kernel):
    is_live = "[part.comm is not None for part in (view, view.graph)]"
    assert kernel.run("view = fl.debug(*models.mlp())", is_live, cellId="a") == [False, False]
    assert kernel.run("view", is_live, cellId="b") == [True, True]
    kernel.run("ipywidgets.HBox([view])", cellId="c")
    assert kernel.run("pass", is_live, cellId="b") == [True, True]
    assert kernel.run("pass", is_live, cellId="b", deletedCells=["c"]) == [False, False]
    assert kernel.run("view.selection = 'z'\nview", is_live, cellId="b") == [True, True]


def test_other_results_stay_in_the_output_cache(kernel):
    kernel.run("models.mlp()[0].program", cellId="d")
    kernel.run("'kept'", cellId="d")
    assert kernel.run("0", "[*Out.values()][-2]", cellId="d") == "kept"


def test_an_unused_workbench_frees_its_trace_without_waiting_for_the_collector():
    gc.disable()
    try:
        trace = weakref.ref(fl.debug(*models.rnn()).trace)
        assert trace() is None
    finally:
        gc.enable()
