/** The backward explorer: replays `append_backward` on the graph, one decision at a time. */

import { checklist, choice, codeBox, h } from "./dom.js";
import { graphPanel } from "./graph.js";
import { player } from "./player.js";

/**
 * @typedef {object} Replay
 * @property {{kind: string, sentence: string, inside: string, nodes: number[]}[]} steps
 * @property {number[]} nodes the position at which each appears
 * @property {number[]} arrows
 */

/** @param {import("./kernel.js").Kernel} kernel */
export function explorerPanel(kernel) {
  const { element: graph, stage } = graphPanel(kernel);
  const controls = player(
    kernel,
    (position) => kernel.set({ position }),
    () => 1100,
  );
  const loss = choice("Loss", (value) => kernel.set({ loss: value }));
  const parameters = checklist("Parameters", (values) => kernel.set({ parameter_list: values }));
  const counter = h("span", { class: "fl-counter" });
  const kind = h("span", { class: "fl-kind" });
  const sentence = h("span", { class: "fl-sentence", "aria-live": "polite" });
  const change = h("div", { class: "fl-change" });
  const code = codeBox();

  kernel.watch(["_scene"], () => {
    const { choices } = kernel.get("_scene");
    loss.show(choices.losses, kernel.get("loss"));
    parameters.show(choices.parameters, choices.chosen);
    change.innerHTML = choices.change;
  });
  kernel.watch(["code"], () => code.show(kernel.get("code")));
  kernel.watch(["_scene", "position"], () => {
    /** @type {Replay} */
    const replay = kernel.get("_scene").replay;
    const position = Math.min(kernel.get("position"), replay.steps.length - 1);
    const step = replay.steps[position];
    stage.nodes.forEach((node, i) => {
      node.classList.toggle("future", replay.nodes[i] > position);
      node.classList.toggle("current", step.nodes.includes(i));
    });
    stage.arrows.forEach((arrow, i) =>
      arrow.classList.toggle("future", replay.arrows[i] > position),
    );
    if (step.nodes.length) stage.camera.show(stage.scene.nodes[step.nodes[0]].box, 60);
    controls.show(position, replay.steps.length - 1);
    counter.textContent = `${position} / ${replay.steps.length - 1}`;
    kind.textContent = step.inside ? `${step.inside} › ${step.kind}` : step.kind;
    sentence.innerHTML = step.sentence;
  });

  return h(
    "div",
    { class: "fl-explorer" },
    h("div", { class: "fl-bar" }, controls.element, counter, loss.element, parameters.element),
    h("div", { class: "fl-narration" }, kind, sentence),
    graph,
    change,
    code.element,
  );
}
