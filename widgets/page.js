/** The graph view in an exported page, with a stand-in for Python that has its answers ready. */

import { render } from "./main.js";

/**
 * @typedef {object} Contents
 * @property {{scene: import("./stage.js").Scene, folds: Record<string, number>}[]} states
 *   the first scene, and those that its folds lead to
 * @property {Record<string, string>} details the inspector's markup for each selection
 */

/** @param {HTMLElement} el @param {Contents} contents */
export function showPage(el, { states, details }) {
  for (const { scene, folds } of states) {
    const missing = scene.nodes.flatMap(({ fold }, i) =>
      fold === null || fold in folds || fold in states[0].folds
        ? []
        : [`[data-node="${i}"] .toggle`],
    );
    if (missing.length) scene.svg += `<style>${missing.join()} { display: none }</style>`;
  }
  /** @type {Record<string, any>} */
  const traits = { _panel: "graph", _scene: states[0].scene, selection: null, step: null };
  traits.height = Math.max(window.innerHeight - 110, 320);
  /** @type {[string, (...details: any[]) => void][]} */
  let listeners = [];
  let state = states[0];
  /** @param {string} event @param {...unknown} rest */
  const emit = (event, ...rest) =>
    listeners.forEach(([name, call]) => name === event && call(...rest));
  /** @param {string} name @param {unknown} value */
  function set(name, value) {
    if (traits[name] === value) return;
    traits[name] = value;
    emit(`change:${name}`);
  }
  /** @type {Record<string, (...details: any[]) => unknown>} */
  const answers = {
    inspect: (key) => (Object.hasOwn(details, key) ? details[key] : "<p>Not in this file.</p>"),
    search: (query) =>
      state.scene.nodes
        .filter((node) => node.style !== "inner")
        .filter((node) =>
          [node.title, node.label, node.key].join().toLowerCase().includes(query.toLowerCase()),
        )
        .map((node) => ({ key: node.key, label: node.label, what: node.title }))
        .slice(0, 50),
    fold: (key) => {
      const next = states[state.folds[key] ?? states[0].folds[key]];
      set("error", next ? "" : "This file has no picture of that. Open the program in a notebook.");
      state = next ?? state;
      set("_scene", state.scene);
    },
  };
  render({
    el,
    model: {
      get: (name) => traits[name],
      set,
      save_changes() {},
      on: (event, listener) => void listeners.push([event, listener]),
      off: (_, listener) => void (listeners = listeners.filter(([, call]) => call !== listener)),
      send: (/** @type {any} */ { id, question, details: rest }) =>
        emit("msg:custom", { id, answer: answers[question](...rest) ?? null }),
    },
  });
}
