/** One variable at the cursor: a bar for each unit of its value and of its gradient. */

import { h } from "./dom.js";

const KEPT = 8; // variables whose steps stay in the browser

/** @param {import("./kernel.js").Kernel} kernel */
export function readout(kernel) {
  /** Each variable's values and gradients, step after step; empty until they arrive.
   * @type {Map<string, Float64Array[]>} */
  let series = new Map();
  let again = () => {};
  const sides = [strip("forward"), strip("backward")];
  kernel.watch(["_sheet"], () => {
    series = new Map();
    again();
  });

  /** @param {string} name */
  async function fetch(name) {
    const wanted = series.set(name, []);
    if (wanted.size > KEPT) wanted.delete([...wanted.keys()][0]);
    /** @type {{buffers: DataView[]}} */
    const { buffers } = await kernel.ask("series", name);
    const copy = (/** @type {DataView} */ { buffer, byteOffset, byteLength }) =>
      new Float64Array(buffer.slice(byteOffset, byteOffset + byteLength));
    wanted.set(name, buffers.map(copy));
    again();
  }

  /**
   * @param {import("./stepper.js").Station | undefined} station
   * @param {number} step
   * @param {boolean} backward
   */
  function show(station, step, backward) {
    again = () => show(station, step, backward);
    const { length, stations } = kernel.get("_sheet");
    if (!station || !stations.includes(station)) return;
    if (!series.has(station.name)) fetch(station.name);
    const found = series.get(station.name) ?? [];
    const { label, type, inputs } = station;
    const titles = [type ? `${label} = ${type}(${inputs.join(", ")})` : label, `${label}@GRAD`];
    sides.forEach((side, i) => {
      const units = found[i] ? found[i].length / length : 0;
      const absent = !found.length ? "…" : "no gradient";
      side.show(titles[i], found[i]?.subarray(step * units, (step + 1) * units) ?? absent);
      side.element.classList.toggle("waiting", i === 1 && !backward);
    });
  }
  return {
    element: h("div", { class: "fl-columns fl-readout" }, ...sides.map((s) => s.element)),
    show,
  };
}

/** @param {string} tone */
function strip(tone) {
  const [title, peak, plot] = [h("code"), h("small"), h("div")];
  plot.innerHTML = `<svg preserveAspectRatio="none"><path class="zero" d="M0 0H9999"/><path/><path class="wrong"/></svg>`;
  const svg = plot.children[0];
  /** @type {Float64Array} */
  let shown = new Float64Array();
  plot.onpointermove = ({ offsetX }) => {
    const unit = Math.floor((offsetX / plot.clientWidth) * shown.length);
    plot.title = unit in shown ? `[${unit}] ${format(shown[unit])}` : "";
  };
  /** @param {string} words @param {Float64Array | string} values or why there are none */
  function show(words, values) {
    shown = typeof values === "string" ? new Float64Array() : values;
    const finite = shown.filter(Number.isFinite);
    const [low, high] = [Math.min(...finite), Math.max(...finite)];
    const scale = Math.max(-low, high) || 1;
    const paths = ["", ""];
    shown.forEach((value, i) => {
      if (Number.isFinite(value)) paths[0] += `M${i + 0.1} 0v${(-value / scale).toFixed(3)}h.8V0z`;
      else paths[1] += `M${i + 0.1} -1v2h.8v-2z`;
    });
    svg.setAttribute("viewBox", `0 -1.05 ${Math.max(shown.length, 1)} 2.1`);
    paths.forEach((path, i) => svg.children[i + 1].setAttribute("d", path));
    const facts = finite.length
      ? [low === high ? format(low) : `${format(low)} to ${format(high)}`]
      : [];
    if (finite.length < shown.length) facts.push(`✕ ${shown.length - finite.length} NaN or Inf`);
    title.textContent = title.title = words;
    peak.textContent = typeof values === "string" ? values : facts.join(", ") || "no elements";
  }
  return {
    element: h("div", { class: `fl-strip ${tone}` }, h("div", {}, title, peak), plot),
    show,
  };
}

/** Three digits, as in Python's charts. @param {number} value */
function format(value) {
  const size = Math.abs(value);
  return size && (size < 1e-4 || size >= 1e3)
    ? value.toExponential(2).replace(/\.?0*e\+?/, "e")
    : String(Number(value.toPrecision(3)));
}
