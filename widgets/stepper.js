/** The stepper. Python draws the charts once; scrubbing only moves a cursor over them. */

import { button, checklist, choice, clamp, closest, h } from "./dom.js";
import { player } from "./player.js";
import { readout } from "./readout.js";

/**
 * @typedef {{name: string, label: string, type: string, remark: string, inputs: string[], aliases: string[]}} Station
 * @typedef {object} Sheet
 * @property {string[]} columns markup for the values and for the gradients
 * @property {number} length
 * @property {number[]} outer the lengths of the loops around this one
 * @property {boolean} reverse
 * @property {number} rows
 * @property {boolean[] | null} real which steps of this row are not padding
 * @property {string[]} tokens
 * @property {Station[]} stations what one step goes through, in order
 * @property {[string, string][]} weights
 * @property {[string, string][]} loops
 * @typedef {import("./kernel.js").Kernel} Kernel
 */

/** The run as positions: each step in the loop's own order, and then each again on the way back. */
class Cursor {
  /** @param {Kernel} kernel */
  constructor(kernel) {
    this.kernel = kernel;
  }

  /** @returns {Sheet} */
  get sheet() {
    return this.kernel.get("_sheet");
  }

  get backward() {
    return this.kernel.get("direction") === "backward";
  }

  /** The time index in each loop around this one, and then in this one. */
  get steps() {
    const given = this.kernel.steps;
    const lengths = [...this.sheet.outer, this.sheet.length];
    return lengths.map((length, depth) => clamp(given[depth] ?? 0, 0, Math.max(length - 1, 0)));
  }

  get step() {
    return this.steps[this.sheet.outer.length];
  }

  /** The traits that put one loop at a time index. @param {number} time */
  at(time, depth = this.sheet.outer.length) {
    const [step, ...inner_steps] = this.steps.map((now, i) => (i === depth ? time : now));
    return { step, inner_steps };
  }

  get last() {
    return Math.max(2 * this.sheet.length - 1, 0);
  }

  get position() {
    const done = this.sheet.reverse ? this.sheet.length - 1 - this.step : this.step;
    return this.backward ? this.last - done : done;
  }

  /** The selected variable's place in the step, or -1. */
  get station() {
    const key = this.kernel.get("selection");
    return this.sheet.stations.findIndex((s) => s.name === key || s.aliases.includes(key));
  }

  /** @param {number} position @param {Record<string, unknown>} [also] */
  go(position, also = {}) {
    const { length, reverse } = this.sheet;
    const backward = position >= length;
    const done = backward ? this.last - position : position;
    const step = Math.max(reverse ? length - 1 - done : done, 0);
    this.kernel.set({ ...this.at(step), direction: backward ? "backward" : "forward", ...also });
  }

  /** One op on or back, over the end of a step if need be. @param {number} by */
  nudge(by) {
    const { stations, length } = this.sheet;
    const count = stations.length;
    const within = this.backward ? count - 1 - this.station : this.station;
    const now = this.position * count + (this.station < 0 ? (by > 0 ? -1 : count) : within);
    const next = clamp(now + by, 0, (this.last + 1) * count - 1);
    const position = Math.floor(next / count);
    const station = position >= length ? count - 1 - (next % count) : next % count;
    this.go(position, { selection: stations[station].name });
  }
}

/** @param {Kernel} kernel */
export function stepperPanel(kernel) {
  const cursor = new Cursor(kernel);
  const controls = player(
    kernel,
    (to) => cursor.go(to),
    (last) => clamp(8000 / last, 16, 450),
  );
  const counter = h("span", { class: "fl-when" });
  const stations = h("div", { class: "fl-stations" });
  const ops = h(
    "span",
    { class: "fl-group" },
    button("Previous op", () => cursor.nudge(-1), "‹ op"),
    button("Next op", () => cursor.nudge(1), "op ›"),
  );
  const bars = h(
    "div",
    {},
    h("div", { class: "fl-bar" }, controls.element, counter),
    h("div", { class: "fl-bar fl-ops" }, ops, stations),
  );
  const current = readout(kernel);
  const notice = h("div", { class: "fl-change", role: "status" });
  const columns = [column(cursor, false, controls.pause), column(cursor, true, controls.pause)];

  kernel.watch(["_sheet"], () => {
    const { sheet } = cursor;
    columns.forEach(({ draw }, side) => draw(sheet.columns[side]));
    stations.replaceChildren(
      ...sheet.stations.map(({ name, label, remark }) => {
        const face = h("span", {}, label, h("small", {}, remark));
        return button(`${label} ${remark}`.trim(), () => kernel.set({ selection: name }), face);
      }),
    );
  });
  function showStation() {
    const { station } = cursor;
    [...stations.children].forEach((chip, i) => (chip.ariaPressed = String(i === station)));
    const chip = /** @type {HTMLElement | undefined} */ (stations.children[station]);
    if (chip) stations.scrollLeft = chip.offsetLeft - (stations.clientWidth - chip.clientWidth) / 2;
  }
  kernel.watch(["_sheet", "selection"], showStation);
  requestAnimationFrame(showStation); // by then the chips have their widths
  kernel.watch(["_sheet", "step", "inner_steps", "direction", "selection"], () => {
    const { sheet, step, backward } = cursor;
    const words = [backward ? "← backward" : "forward →", `step ${cursor.steps.join(", ")}`];
    if (sheet.tokens[step]) words.push(`“${sheet.tokens[step]}”`);
    if (sheet.real && !sheet.real[step]) words.push("padding");
    counter.textContent = words.join(" · ");
    bars.className = backward ? "backward" : "forward";
    controls.show(cursor.position, cursor.last);
    for (const side of columns) side.update();
    const first = sheet.stations.find(({ name }) => name === kernel.get("variables")[0]);
    current.show(sheet.stations[cursor.station] ?? first, step, backward);
  });
  kernel.watch(["_notice"], () => (notice.innerHTML = kernel.get("_notice")));

  return h(
    "div",
    { class: "fl-stepper" },
    bars,
    current.element,
    h("div", { class: "fl-columns" }, ...columns.map(({ element }) => element)),
    notice,
    settings(cursor),
  );
}

/** The charts of one direction, under a cursor and a veil over what the run has yet to reach.
 * @param {Cursor} cursor
 * @param {boolean} isBackward
 * @param {() => void} pause
 */
function column(cursor, isBackward, pause) {
  const tone = isBackward ? "backward" : "forward";
  const element = h("div", { class: `fl-column ${tone}` });
  const [veil, marker] = [h("div", { class: "fl-veil" }), h("div", { class: "fl-marker" })];
  /** The veil and the marker each move as one, and have a piece over every plot.
   * @param {string} markup
   */
  function draw(markup) {
    element.innerHTML = markup;
    const heights = [...element.children].map((chart) => chart.getAttribute("height"));
    for (const cover of [veil, marker]) {
      cover.replaceChildren(
        ...heights.map((height) => h("div", { style: `--height: ${height}px` })),
      );
    }
    element.append(veil, marker);
  }
  /** @param {PointerEvent} event */
  function scrub(event) {
    if (!(event.buttons & 1)) return;
    pause();
    const { left, width } = element.getBoundingClientRect();
    const { length } = cursor.sheet;
    const step = clamp(
      Math.floor(((event.clientX - left) / width) * length),
      0,
      Math.max(length - 1, 0),
    );
    const name = event.type === "pointerdown" && closest(event, "[data-name]")?.dataset.name;
    cursor.kernel.set({
      ...cursor.at(step),
      direction: tone,
      ...(name ? { selection: name } : {}),
    });
  }
  element.onpointerdown = element.onpointermove = scrub;
  function update() {
    const { step, backward, sheet } = cursor;
    const goesRight = sheet.reverse === isBackward;
    let [from, to] = goesRight ? [step + 1, sheet.length] : [0, step];
    if (backward !== isBackward) [from, to] = [0, backward ? 0 : sheet.length];
    const share = 100 / Math.max(sheet.length, 1);
    veil.style.transform = `translateX(${from * share}%) scaleX(${((to - from) * share) / 100})`;
    marker.style.width = `${share}%`;
    marker.style.transform = `translateX(${step * 100}%)`;
    marker.classList.toggle("active", backward === isBackward);
  }
  return { element, draw, update };
}

/** A labelled field for a whole number from 0 to `count - 1`.
 * @param {string} label
 * @param {number} value
 * @param {number} count
 * @param {(value: number) => void} onchange
 */
function index(label, value, count, onchange) {
  const max = Math.max(count - 1, 0);
  const input = h("input", { type: "number", min: 0, max, value });
  input.onchange = () => onchange(clamp(Math.trunc(input.valueAsNumber) || 0, 0, max));
  return h("label", { class: "fl-field" }, label, input);
}

/** @param {Cursor} cursor */
function settings(cursor) {
  const { kernel } = cursor;
  const indices = h("span", { class: "fl-field" });
  const loop = choice("Loop", (value) => kernel.set({ loop: Number(value) }));
  const weight = choice("Weight", (value) => kernel.set({ weight: value }));
  const variables = checklist("Maps", (values) => kernel.set({ variables: values }));
  const rescale = h("input", {
    type: "checkbox",
    onchange: () => kernel.set({ rescale: rescale.checked }),
  });
  const limit = h("input", { type: "number", min: 0, step: "any", "aria-label": "Limit" });
  const resume = () => kernel.ask("resume", limit.value ? limit.valueAsNumber : null);
  limit.onkeydown = (event) => void (event.key === "Enter" && resume());
  kernel.watch(["_sheet"], () => {
    const { sheet } = cursor;
    const focused = [...indices.children].findIndex((field) => field.matches(":focus-within"));
    indices.replaceChildren(
      ...sheet.outer.map((length, depth) =>
        index("Outer step", cursor.steps[depth], length, (t) => kernel.set(cursor.at(t, depth))),
      ),
      index("Row", kernel.get("row"), sheet.rows, (row) => kernel.set({ row })),
    );
    indices.querySelectorAll("input")[focused]?.focus({ preventScroll: true });
    rescale.checked = kernel.get("rescale");
    loop.show(sheet.loops, String(kernel.get("loop")));
    weight.show(sheet.weights, kernel.get("weight"));
    variables.show(
      sheet.stations.map((s) => [
        s.name,
        `${s.label} ${s.remark === "previous" ? s.remark : ""}`.trim(),
      ]),
      kernel.get("variables"),
    );
  });
  return h(
    "div",
    { class: "fl-bar fl-settings" },
    loop.element,
    indices,
    variables.element,
    weight.element,
    h("label", { class: "fl-field" }, rescale, "Scale gradients per step"),
    h("span", { class: "fl-spring" }),
    button("First NaN", () => kernel.ask("first_nan")),
    h(
      "span",
      { class: "fl-field" },
      "Break above",
      h("span", { class: "fl-group" }, limit, button("Next hit", resume)),
    ),
  );
}
