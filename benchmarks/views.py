"""The views in real JupyterLab: from running a cell to the painted graph, and scrubbing.

It needs the dev extra and Chromium. With `netron` installed, Netron draws the same forward graph.
"""

import logging
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import duration, peer, print_table

ROUNDS = 3

RUN_CELL = """async () => {
    const start = performance.now();
    window.jupyterapp.commands.execute("notebook:run-cell");
    while (!document.querySelector(".fl-view .node")) await new Promise(requestAnimationFrame);
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return (performance.now() - start) / 1000;
}"""

# One step each frame. A step's cost runs from the slider's event to the end of that frame's work.
SCRUB = """async () => {
    const slider = document.querySelector(".fl-stepper input[type=range]"), costs = [];
    for (let position = 0; position < 2000; position += 5) {
        await new Promise(requestAnimationFrame);
        const start = performance.now();
        slider.value = position;
        slider.dispatchEvent(new Event("input"));
        const channel = new MessageChannel();
        channel.port2.postMessage(0);
        await new Promise((done) => (channel.port1.onmessage = done));
        costs.push((performance.now() - start) / 1000);
    }
    return costs;
}"""


def as_onnx(program):
    """The forward graph's wiring as an ONNX file, which takes only a few protobuf fields."""

    def field(number, data):
        data, size = data.encode() if isinstance(data, str) else data, bytearray()
        rest = len(data)
        while rest > 127:
            size.append(rest & 127 | 128)
            rest >>= 7
        return bytes([number << 3 | 2, *size, rest]) + data

    types = {"multiply": "Mul", "subtract": "Sub", "reduce_sum": "ReduceSum"}
    nodes = [
        b"".join(field(1, v.name) for v in op.inputs)
        + field(2, op.outputs[0].name)
        + field(4, types.get(op.type, op.type.title()))
        for op in program.blocks[0].ops
    ]
    weights = field(5, b"\x08\x02\x10\x01" + field(8, "w") + field(9, bytes(8)))
    graph = b"".join(field(1, node) for node in nodes) + weights + field(11, field(1, "x"))
    return b"\x08\x08" + field(7, graph) + field(8, b"\x10\x11")


def netron_seconds(browser, netron, program):
    """From handing the file to a loaded Netron page to its graph, to within 0.05 s."""

    logging.getLogger("netron.server").disabled = True
    host, port = netron.start(address=("127.0.0.1", 0), browse=False)
    url, page = f"http://{host}:{port}/", browser.new_page()
    # Netron reports to its makers. Those requests are dropped before they leave the browser.
    page.route(lambda wanted: not wanted.startswith(url), lambda route: route.abort())
    try:
        page.goto(url)
        page.get_by_role("button", name="Accept").click()
        page.wait_for_selector("body.welcome:not(.spinner) #open-file-button")
        model = {"name": "model.onnx", "mimeType": "application/onnx", "buffer": as_onnx(program)}
        start = time.perf_counter()
        page.set_input_files("#open-file-dialog", model)
        while not page.locator("body.default").count():
            assert time.perf_counter() < start + 120, "Netron did not draw the graph"
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        assert page.locator(".graph-node").count() >= len(program.blocks[0].ops)
        return seconds
    finally:
        page.close()
        netron.stop()


def drawing_rows(notebook, browser):
    from tests.views import models

    netron = peer("netron")

    def draw():
        notebook.write("loss.program")
        notebook.page.wait_for_selector(".fl-view", state="detached")
        return notebook.page.evaluate(RUN_CELL)

    notebook.run("loss, _ = models.tangle(500)\nfl.append_backward(loss);")
    yield "the first view of a kernel, with its imports", "", duration(draw()), "-", ""
    for name, model, has_peer in [
        ("unrolled RNN", "unrolled(143)", False),
        ("random wiring", "tangle(250)", False),
        ("random wiring", "tangle(1000)", True),
        ("unrolled RNN", "unrolled(2860)", False),
        ("random wiring", "tangle(10_000)", True),
        ("unrolled RNN", "unrolled(14_300)", False),
        ("random wiring", "tangle(45_000)", False),
        ("random wiring, reaching anywhere", "tangle(45_000, reach=45_000)", False),
    ]:
        notebook.run(f"loss, _ = models.{model}\nfl.append_backward(loss);")
        ours = min(draw() for _ in range(ROUNDS))
        summary = notebook.page.locator(".fl-status span").first.inner_text()
        theirs = None
        if netron and has_peer:
            program = eval(model, vars(models))[0].program
            theirs = min(netron_seconds(browser, netron, program) for _ in range(2))
        yield (
            name,
            summary,
            duration(ours),
            duration(theirs),
            f"{theirs / ours:.1f}x" if theirs else "",
        )


def scrubbing_row(notebook):
    view = notebook.run("fl.trace(*models.lstm(steps=1000, units=256))")
    view.locator(".fl-strip small", has_text=" to ").first.wait_for(timeout=120_000)
    costs = sorted(notebook.page.evaluate(SCRUB))
    return map(duration, (statistics.median(costs), costs[len(costs) * 95 // 100], costs[-1]))


def main():
    if not (peer("playwright") and peer("jupyterlab")):
        return print("\nThe views' benchmark needs Playwright and JupyterLab.")
    from playwright.sync_api import sync_playwright

    from tests.browser import lab

    if not lab.chromium():
        return print("\nThe views' benchmark needs chromium on the PATH.")
    with (
        tempfile.TemporaryDirectory() as home,
        lab.serve(Path(home)) as server,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=lab.chromium())
        notebook = lab.Notebook(browser, server, height=1000)
        notebook.run(lab.PRELUDE)
        print_table(
            "From running the cell to the painted graph",
            ["Program", "Forward and backward", "fluidnb", "Netron, forward only", "Ratio"],
            drawing_rows(notebook, browser),
        )
        print_table(
            "Scrubbing a 1,000-step, 256-unit LSTM: the browser's work for one step",
            ["Median", "95th percentile", "Slowest"],
            [scrubbing_row(notebook)],
        )
