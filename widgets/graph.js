/** The graph view: a tool bar, the stage and the inspector. */

import { button, choice, h, icon } from "./dom.js";
import { Stage } from "./stage.js";

/** @typedef {import("./kernel.js").Kernel} Kernel */

const KEYS = [
  ["← ↑ → ↓", "move the selection"],
  ["G", "go to the facing op"],
  ["Enter", "open or fold"],
  ["+ − F", "zoom, fit"],
  ["/", "search"],
];

/** @param {Kernel} kernel */
export function graphPanel(kernel) {
  const stage = new Stage(kernel);
  const finder = search(kernel, stage);
  const overlay = choice("Colour by", (value) => kernel.set({ overlay: value || null }));
  const bar = h(
    "div",
    { class: "fl-bar" },
    finder.element,
    overlay.element,
    h("span", { class: "fl-spring" }),
    h(
      "span",
      { class: "fl-group" },
      button("Zoom out", () => stage.camera.zoom(0.8), icon("M3.5 8h9")),
      button("Zoom in", () => stage.camera.zoom(1.25), icon("M3.5 8h9M8 3.5v9")),
      button("Fit", () => stage.camera.fit()),
    ),
    exporter(kernel),
  );
  const [summary, legend] = [h("span"), h("span", { class: "fl-legend" })];
  kernel.watch(["_scene"], () => {
    const { overlays = [], legend: key = "", summary: words } = kernel.get("_scene");
    overlay.show([["", "nothing"], ...overlays], kernel.get("overlay") ?? "");
    summary.textContent = words;
    legend.innerHTML = key;
  });
  stage.element.addEventListener("keydown", (event) => {
    if (event.key !== "/") return;
    event.preventDefault();
    finder.input.focus();
  });
  const element = h(
    "div",
    { class: "fl-graph" },
    bar,
    h("div", { class: "fl-split" }, stage.element, inspector(kernel)),
    h("div", { class: "fl-status" }, summary, legend),
  );
  return { element, stage };
}

/** @param {Kernel} kernel */
function inspector(kernel) {
  const body = h("div", { class: "fl-details", "aria-live": "polite" });
  const element = h("aside", { class: "fl-inspector" }, body);
  const help = h(
    "div",
    { class: "fl-help" },
    h("p", {}, "Click an op to see its shapes, its source line and its gradient rule."),
    h(
      "dl",
      {},
      ...KEYS.flatMap(([key, does]) => [h("dt", {}, h("kbd", {}, key)), h("dd", {}, does)]),
    ),
    h("p", {}, "Drag to pan. Hold Ctrl and scroll to zoom."),
  );
  const inspect = kernel.latest("inspect", (markup) => {
    body.ariaBusy = "false";
    if (kernel.get("selection") !== null) body.innerHTML = markup;
  });
  kernel.watch(["selection", "step", "inner_steps", "_scene"], () => {
    const selection = kernel.get("selection");
    element.classList.toggle("empty", selection === null);
    body.ariaBusy = String(selection !== null);
    if (selection === null) body.replaceChildren(help);
    else inspect(selection, kernel.steps);
  });
  return element;
}

/** @param {Kernel} kernel @param {Stage} stage */
function search(kernel, stage) {
  const input = h("input", { type: "search", placeholder: "Search", "aria-label": "Search" });
  const results = h("div", { class: "fl-menu", role: "listbox", hidden: "" });
  let active = 0;
  const mark = () => {
    [...results.children].forEach((row, i) => (row.ariaSelected = String(i === active)));
    results.children[active]?.scrollIntoView({ block: "nearest" });
  };
  /** @param {string} key */
  const pick = (key) => {
    kernel.set({ selection: key });
    stage.element.focus({ preventScroll: true });
  };
  const find = kernel.latest("search", (/** @type {Record<string, string>[]} */ matches) => {
    const rows = matches.map(({ key, label, what }) =>
      h("div", { role: "option", onclick: () => pick(key) }, label, h("small", {}, what)),
    );
    results.replaceChildren(...(rows.length ? rows : [h("div", {}, "Nothing matches")]));
    results.hidden = !input.value || document.activeElement !== input;
    active = 0;
    mark();
  });
  input.oninput = () => find(input.value);
  input.onblur = () => (results.hidden = true);
  results.onmousedown = (event) => event.preventDefault(); // keep the focus until the click
  input.onkeydown = (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const rows = /** @type {HTMLElement[]} */ ([...results.children]);
    if (move) active = (active + move + rows.length) % rows.length;
    else if (event.key === "Enter") rows[active]?.click();
    else if (event.key === "Escape") stage.element.focus();
    else return;
    event.preventDefault();
    event.stopPropagation();
    mark();
  };
  return { element: h("div", { class: "fl-search" }, input, results), input };
}

/** @param {Kernel} kernel */
function exporter(kernel) {
  const formats = ["svg", "dot", "html"];
  const select = h(
    "select",
    { "aria-label": "Export", class: "fl-export" },
    h("option", { value: "", hidden: "" }, "Export"),
    ...formats.map((value) => h("option", { value }, value.toUpperCase())),
  );
  select.onchange = async () => {
    const format = select.value;
    select.value = "";
    const href = URL.createObjectURL(new Blob([await kernel.ask("export", format)]));
    h("a", { href, download: `program.${format}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 10_000);
  };
  return select;
}
