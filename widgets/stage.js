/** The graph itself: it shows Python's scene, lights up a selection, and takes clicks and keys. */

import { Camera } from "./camera.js";
import { closest, h } from "./dom.js";

/**
 * @typedef {object} SceneNode
 * @property {string} key what selecting it selects
 * @property {string} style
 * @property {string} title
 * @property {string} label what the user calls its variable
 * @property {string[]} names other selections that mean this node
 * @property {import("./camera.js").Box} box
 * @property {number} lane
 * @property {number | null} seat shared with the nodes that face it in the other lanes
 * @property {number[]} reads the nodes of other lanes whose values it reads
 * @property {string | null} fold
 * @property {boolean} open
 *
 * @typedef {object} Scene
 * @property {string} svg
 * @property {number} width
 * @property {number} height
 * @property {string} summary
 * @property {SceneNode[]} nodes
 * @property {[number, number][]} arrows
 */

const SVG = "http://www.w3.org/2000/svg";
const MAIN = ["op", "folded", "frame", "pill", "ghost"];
/** @type {Record<string, [number, number]>} */
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Stage {
  /** @type {Scene} */
  scene = { svg: "", width: 1, height: 1, summary: "", nodes: [], arrows: [] };
  /** @type {Element[]} */
  nodes = [];
  /** @type {Element[]} */
  arrows = [];
  element = h("div", {
    class: "fl-stage",
    tabindex: 0,
    role: "application",
    "aria-label": "Graph",
  });
  #content = document.createElementNS(SVG, "g");
  #links = document.createElementNS(SVG, "g");
  /** The node that the user last chose, among those that share its key. */
  #current = -1;
  /** @type {{fold: string, lane: number, x: number, y: number} | null} */
  #anchor = null;
  #kernel;

  /** @param {import("./kernel.js").Kernel} kernel */
  constructor(kernel) {
    this.#kernel = kernel;
    const svg = document.createElementNS(SVG, "svg");
    svg.append(this.#content);
    this.#links.classList.add("links");
    this.element.append(svg);
    this.camera = new Camera(this.element, this.#content);
    this.element.addEventListener("click", (event) => this.#click(event));
    this.element.addEventListener("keydown", (event) => this.#key(event));
    const resizing = new ResizeObserver(() => requestAnimationFrame(() => this.camera.frame()));
    resizing.observe(this.element);
    kernel.onClose(() => resizing.disconnect());
    kernel.watch(["_scene", "height"], () => this.#draw());
    kernel.watch(["selection"], () => this.#light(true));
  }

  #draw() {
    const { camera } = this;
    this.scene = this.#kernel.get("_scene");
    this.#content.innerHTML = this.scene.svg; // Python escaped every name in it
    this.#content.querySelector(".node:not(.frame)")?.before(this.#links);
    [this.nodes, this.arrows] = [this.#numbered("node"), this.#numbered("arrow")];
    Object.assign(camera, { width: this.scene.width, height: this.scene.height });
    camera.tallest = this.#kernel.get("height");
    camera.frame();
    const anchor = this.#anchor;
    const node = this.scene.nodes.find((n) => n.fold === anchor?.fold && n.lane === anchor.lane);
    if (anchor && node) {
      const [x, y] = this.#onScreen(node);
      camera.move(anchor.x - x, anchor.y - y);
    }
    [this.#anchor, this.#current] = [null, -1];
    this.#light(!node);
  }

  /** @param {string} kind */
  #numbered(kind) {
    /** @type {Element[]} */
    const found = [];
    for (const element of this.#content.querySelectorAll(`[data-${kind}]`)) {
      found[Number(element.getAttribute(`data-${kind}`))] = element;
    }
    return found;
  }

  /** @param {SceneNode} node */
  #onScreen({ box }) {
    return [this.camera.x + box[0] * this.camera.scale, this.camera.y + box[1] * this.camera.scale];
  }

  /** Mark the selection, what faces it in the other lanes, and the values that those read.
   * @param {boolean} follow whether to bring it into view
   */
  #light(follow) {
    const { nodes, arrows } = this.scene;
    const key = this.#kernel.get("selection");
    /** @param {(node: SceneNode) => boolean} test */
    const where = (test) => nodes.flatMap((node, i) => (test(node) ? [i] : []));
    let chosen = where((n) => n.style !== "inner" && (n.key === key || n.names.includes(key)));
    const plain = chosen.filter((i) => !["ghost", "literal"].includes(nodes[i].style));
    if (plain.length && plain.length < chosen.length && !chosen.includes(this.#current))
      chosen = plain;
    if (!chosen.includes(this.#current)) this.#current = chosen[0] ?? -1;
    const current = nodes[this.#current];
    const twins = current && MAIN.includes(current.style) ? this.#facing(current) : [];
    const readers = current ? [...new Set([this.#current, ...twins])] : [];
    const reads = readers.flatMap((i) => nodes[i].reads);
    this.nodes.forEach((element, i) => {
      element.classList.toggle("selected", chosen.includes(i) && !twins.includes(i));
      element.classList.toggle("twin", twins.includes(i));
      element.classList.toggle("read", reads.includes(i));
    });
    this.arrows.forEach((element, i) => {
      element.classList.toggle(
        "lit",
        arrows[i].some((end) => readers.includes(end)),
      );
    });
    this.#links.replaceChildren(
      ...twins.map((i) => link(current, nodes[i], "twin")),
      ...readers.flatMap((i) => nodes[i].reads.map((j) => link(nodes[j], nodes[i], "read"))),
    );
    if (current && follow) this.camera.show(current.box);
  }

  /** @param {SceneNode} node */
  #facing(node) {
    return this.scene.nodes.flatMap((other, i) =>
      other.seat === node.seat && other.lane !== node.lane && MAIN.includes(other.style) ? [i] : [],
    );
  }

  /** @param {number} index */
  #choose(index) {
    this.#current = index;
    this.#kernel.set({ selection: this.scene.nodes[index]?.key ?? null });
    this.#light(true);
  }

  /** @param {SceneNode | undefined} node */
  #toggle(node) {
    if (!node?.fold) return;
    const [x, y] = this.#onScreen(node);
    this.#anchor = { fold: node.fold, lane: node.lane, x, y };
    this.#kernel.ask("fold", node.fold, !node.open);
  }

  /** @param {MouseEvent} event */
  #click(event) {
    this.element.focus({ preventScroll: true });
    if (this.camera.dragged) return;
    const index = Number(closest(event, "[data-node]")?.dataset.node ?? -1);
    const onToggle = Boolean(closest(event, ".toggle"));
    if (event.detail === 2 ? !onToggle : onToggle) this.#toggle(this.scene.nodes[index]);
    else if (!onToggle) this.#choose(index);
  }

  /** @param {KeyboardEvent} event */
  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const current = this.scene.nodes[this.#current];
    const direction = DIRECTIONS[event.key];
    /** @type {Record<string, () => void>} */
    const actions = {
      Enter: () => this.#toggle(current),
      Escape: () => this.#choose(-1),
      "+": () => this.camera.zoom(1.25),
      "=": () => this.camera.zoom(1.25),
      "-": () => this.camera.zoom(0.8),
      f: () => this.camera.fit(),
      g: () => {
        const twins = current ? this.#facing(current) : [];
        const next = twins.find((i) => this.scene.nodes[i].lane > current.lane) ?? twins[0];
        if (next !== undefined) this.#choose(next);
      },
    };
    if (direction && event.shiftKey) this.camera.move(-80 * direction[0], -80 * direction[1]);
    else if (direction) this.#choose(current ? this.#nearest(current, direction) : 0);
    else if (actions[event.key]) actions[event.key]();
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  /** @param {SceneNode} from @param {[number, number]} direction */
  #nearest(from, [dx, dy]) {
    let [best, least] = [this.#current, Infinity];
    const [x, y] = handle(from);
    this.scene.nodes.forEach((node, i) => {
      const [a, b] = handle(node);
      const ahead = (a - x) * dx + (b - y) * dy;
      const cost = ahead + 3 * Math.abs((a - x) * dy + (b - y) * dx);
      const shown = node.style !== "inner" && !this.nodes[i].classList.contains("future");
      if (shown && ahead > 4 && cost < least) [best, least] = [i, cost];
    });
    return best;
  }
}

/** The point that stands for a node: its centre, or an open one's title. @param {SceneNode} node */
function handle({ box: [x, y, width, height], open }) {
  return [x + width / 2, y + (open ? 12 : height / 2)];
}

/** A dashed line between two lanes. @param {SceneNode} from @param {SceneNode} to @param {string} kind */
function link(from, to, kind) {
  const [[x1, y1], [x2, y2]] = [handle(from), handle(to)];
  // Between lanes that are one below the other, it bows out on the right.
  const isBelow = Math.abs(x2 - x1) < (from.box[2] + to.box[2]) / 2;
  const way = isBelow ? -1 : Math.sign(x2 - x1);
  const start = x1 + ((isBelow ? 1 : way) * from.box[2]) / 2;
  const end = x2 - (way * to.box[2]) / 2;
  const middle = isBelow ? Math.max(start, end) + 40 : (start + end) / 2;
  const head = kind === "read" ? `m${-5 * way} -3.5l${5 * way} 3.5l${-5 * way} 3.5` : "";
  const path = document.createElementNS(SVG, "path");
  path.setAttribute("d", `M${start} ${y1}C${middle} ${y1} ${middle} ${y2} ${end} ${y2}${head}`);
  path.classList.add(kind);
  return path;
}
