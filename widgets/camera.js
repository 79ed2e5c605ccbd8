/** Panning and zooming a scene inside a stage. */

import { clamp, h } from "./dom.js";

const READABLE = 0.6; // a selection is shown at this scale or more
const OVERVIEW = 0.2; // the smallest scale at which a scene opens
const MARGIN = 36;

/** @typedef {[number, number, number, number]} Box left, top, width and height */

export class Camera {
  x = 0;
  y = 0;
  scale = 1;
  width = 1;
  height = 1;
  tallest = 560;
  /** Until the user zooms, the scale follows the stage's width. */
  zoomed = false;
  dragged = false;
  /** What to show once the stage has a size. @type {(() => void) | null} */
  #waiting = null;
  #thumbs = [h("div", { class: "fl-thumb across" }), h("div", { class: "fl-thumb down" })];

  /** @param {HTMLElement} stage @param {SVGGElement} content */
  constructor(stage, content) {
    this.stage = stage;
    this.content = content;
    stage.append(...this.#thumbs);
    stage.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    stage.addEventListener("pointerdown", (event) => this.#drag(event));
  }

  /** Bring every lane into view, and take the height that this needs. */
  frame() {
    const room = this.stage.clientWidth;
    if (!room) return;
    if (!this.zoomed) {
      const across = clamp(room / this.width, OVERVIEW, 1);
      const whole = Math.min(across, this.tallest / this.height);
      // Seeing all of it is worth slightly smaller words.
      this.scale = whole >= Math.min(0.76, 0.88 * across) ? whole : across;
      this.stage.style.minHeight = `${clamp(this.height * this.scale, 180, this.tallest)}px`;
    }
    this.move(0, 0);
    this.#waiting?.();
  }

  /** Show all of the scene. */
  fit() {
    const { clientWidth, clientHeight } = this.stage;
    this.scale = Math.min(1, clientWidth / this.width, clientHeight / this.height);
    this.zoomed = true;
    this.move(0, 0);
  }

  /** @param {number} factor about a point of the stage */
  zoom(factor, x = this.stage.clientWidth / 2, y = this.stage.clientHeight / 2) {
    const ratio = clamp(this.scale * factor, 0.02, 4) / this.scale;
    this.scale *= ratio;
    this.zoomed = true;
    this.move((this.x - x) * (ratio - 1), (this.y - y) * (ratio - 1));
  }

  /** @param {number} dx @param {number} dy the scene never leaves the stage */
  move(dx, dy) {
    const spareX = this.stage.clientWidth - this.width * this.scale;
    const spareY = this.stage.clientHeight - this.height * this.scale;
    this.x = spareX >= 0 ? spareX / 2 : clamp(this.x + dx, spareX, 0);
    this.y = spareY >= 0 ? 0 : clamp(this.y + dy, spareY, 0);
    this.content.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
    const axes = [
      [this.x, spareX, this.width],
      [this.y, spareY, this.height],
    ];
    axes.forEach(([offset, spare, size], axis) => {
      const [thumb, whole] = [this.#thumbs[axis], size * this.scale];
      thumb.hidden = spare > -1;
      thumb.style.setProperty("--start", `${(-100 * offset) / whole}%`);
      thumb.style.setProperty("--seen", `${100 + (100 * spare) / whole}%`);
    });
  }

  /** Zoom in on a box if its words are too small to read. It stays where it is.
   * @param {Box} box
   */
  #approach([left, top, width, height]) {
    if (this.scale >= 0.8 * READABLE) return;
    const [x, y] = [left + width / 2, top + height / 2];
    this.zoom(READABLE / this.scale, this.x + x * this.scale, this.y + y * this.scale);
  }

  /** Centre on a box, along each axis on which its corner is out of sight.
   * @param {Box} box
   * @param {number} [border] how near the stage's edge counts as out of sight
   */
  show(box, border = 0) {
    this.#waiting = this.stage.clientWidth ? null : () => this.show(box, border);
    if (this.#waiting) return;
    if (!this.zoomed) this.#approach(box);
    const [left, top, width, height] = box;
    /** @param {number} start @param {number} size @param {number} room */
    const shift = (start, size, room) => {
      const seen = Math.min(size, room - 2 * MARGIN);
      return start >= border && start + seen <= room - border ? 0 : (room - seen) / 2 - start;
    };
    this.move(
      shift(this.x + left * this.scale, width * this.scale, this.stage.clientWidth),
      shift(this.y + top * this.scale, height * this.scale, this.stage.clientHeight),
    );
  }

  /** The wheel scrolls the notebook, until the user clicks into the stage. @param {WheelEvent} event */
  #wheel(event) {
    const { x, y } = this;
    if (event.ctrlKey || event.metaKey) {
      const { left, top } = this.stage.getBoundingClientRect();
      const factor = Math.exp(-clamp(event.deltaY, -40, 40) / 160);
      this.zoom(factor, event.clientX - left, event.clientY - top);
      event.preventDefault();
    } else if (document.activeElement === this.stage) {
      this.move(-event.deltaX, -event.deltaY);
      if (x !== this.x || y !== this.y) event.preventDefault();
    }
  }

  /** @param {PointerEvent} start */
  #drag(start) {
    if (start.button) return;
    let last = start;
    this.dragged = false;
    const done = new AbortController();
    const options = { signal: done.signal };
    /** @param {PointerEvent} event */
    const follow = (event) => {
      this.dragged ||= Math.hypot(event.x - start.x, event.y - start.y) > 4;
      if (!this.dragged) return;
      this.move(event.x - last.x, event.y - last.y);
      last = event;
    };
    window.addEventListener("pointermove", follow, options);
    window.addEventListener("pointerup", () => done.abort(), options);
    window.addEventListener("pointercancel", () => done.abort(), options);
  }
}
