/** Play, pause, step and scrub through numbered positions. */

import { button, clamp, h, icon } from "./dom.js";

const [PLAY, PAUSE] = ["M5 3l8 5l-8 5z", "M5.5 3.5v9M10.5 3.5v9"];

/**
 * @param {import("./kernel.js").Kernel} kernel
 * @param {(position: number) => void} go
 * @param {(last: number) => number} pace milliseconds for each position while playing
 */
export function player(kernel, go, pace) {
  const slider = h("input", { type: "range", min: 0, max: 0, "aria-label": "Position" });
  let timer = 0;
  /** @param {number} position */
  const seek = (position) => go(clamp(position, 0, Number(slider.max)));
  const toggle = button("Play", () => (timer ? pause() : play()), icon(PLAY));
  toggle.classList.add("primary");

  /** @param {string} label @param {string} path */
  function dress(label, path) {
    toggle.title = toggle.ariaLabel = label;
    toggle.replaceChildren(icon(path));
  }
  function pause() {
    if (timer) dress("Play", PLAY);
    clearInterval(timer);
    timer = 0;
  }
  function play() {
    if (slider.value === slider.max) seek(0);
    dress("Pause", PAUSE);
    timer = setInterval(
      () => {
        seek(slider.valueAsNumber + 1);
        if (slider.value === slider.max) pause();
      },
      pace(Number(slider.max)),
    );
  }
  /** @param {number} by */
  function nudge(by) {
    pause();
    seek(slider.valueAsNumber + by);
  }
  /** @param {number} position @param {number} last */
  function show(position, last) {
    slider.max = String(last);
    slider.value = String(position);
  }

  slider.oninput = () => nudge(0);
  kernel.onClose(pause);
  const buttons = h(
    "span",
    { class: "fl-group" },
    button("Previous step", () => nudge(-1), icon("M10 3.5l-4.5 4.5l4.5 4.5")),
    toggle,
    button("Next step", () => nudge(1), icon("M6 3.5l4.5 4.5l-4.5 4.5")),
  );
  return { element: h("div", { class: "fl-player" }, buttons, slider), show, pause };
}
