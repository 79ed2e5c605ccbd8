/** The entry point of every view. */

import { builderPanel } from "./builder.js";
import { button, closest, h } from "./dom.js";
import { explorerPanel } from "./explorer.js";
import { graphPanel } from "./graph.js";
import { Kernel } from "./kernel.js";
import { reportPanel } from "./report.js";
import { stepperPanel } from "./stepper.js";

/** @type {Record<string, (kernel: Kernel) => HTMLElement>} */
const PANELS = {
  graph: (kernel) => graphPanel(kernel).element,
  explorer: explorerPanel,
  builder: builderPanel,
  stepper: stepperPanel,
  report: reportPanel,
};

const STOPPED = "The kernel that drew this has stopped. Run the cell again to use it.";

/** @param {{model: import("./kernel.js").Model, el: HTMLElement}} host */
export function render({ model, el }) {
  const kernel = new Kernel(model);
  const message = h("pre");
  const dismiss = button("Dismiss", () => kernel.set({ error: "" }));
  const error = h("div", { class: "fl-error fault", role: "alert" }, message, dismiss);
  // The saved picture is a separate output. It shows only where this view does not.
  const pictures = h("style");
  const root = h("div", { class: "fl fl-view", onkeydown: keepKey }, pictures, error);
  el.classList.add("fl-host");
  el.append(root);
  const panel = PANELS[kernel.get("_panel")](kernel);
  const stopped = h("div", { class: "fl-stopped", role: "status", hidden: "" }, STOPPED);
  root.append(stopped, panel);
  kernel.onConnection = (isAlive) => {
    stopped.hidden = isAlive;
    panel.inert = !isAlive;
  };
  root.addEventListener("click", (event) => act(kernel, event));
  kernel.watch(["error"], () => {
    message.textContent = kernel.get("error");
    error.hidden = !kernel.get("error");
  });
  kernel.watch(["_picture"], () => {
    const picture = `.fl-picture-${kernel.get("_picture")}`;
    pictures.textContent = `${picture}, .jp-OutputArea-child:has(> * > ${picture}) { display: none !important }`;
  });
  // Jupyter keeps `el` and what this returns for as long as the page is open.
  kernel.onClose(() => root.remove());
  return kernel.close.bind(kernel);
}

/** Jupyter would take the arrow keys, and delete the cell on "d d". It may still run and save.
 * @param {Event} event
 */
function keepKey(event) {
  const { key, ctrlKey, metaKey, shiftKey } = /** @type {KeyboardEvent} */ (event);
  if (!ctrlKey && !metaKey && !(shiftKey && key === "Enter")) event.stopPropagation();
}

/** Python's markup says what a click does: `data-set` holds traits, `data-ask` a question.
 * @param {Kernel} kernel
 * @param {Event} event
 */
function act(kernel, event) {
  const { set, ask } = closest(event, "[data-set], [data-ask]")?.dataset ?? {};
  if (set) kernel.set(JSON.parse(set));
  if (ask) kernel.ask(.../** @type {[string, ...unknown[]]} */ (JSON.parse(ask)));
}

export default { render };
