/** The builder: a form that adds one statement at a time, and says at once what it would give. */

import { button, codeBox, h } from "./dom.js";
import { graphPanel } from "./graph.js";

/**
 * @typedef {{name: string, hint: string, required: boolean}} Field
 * @typedef {{doc: string, fields: Field[]}} Entry
 */

/** @param {import("./kernel.js").Kernel} kernel */
export function builderPanel(kernel) {
  /** @type {Record<string, Entry>} */
  const catalogue = kernel.get("_catalogue");
  const special = ["data", "parameter", "append_backward"];
  const ops = Object.keys(catalogue).filter((name) => !special.includes(name));
  const picker = h(
    "select",
    { "aria-label": "Op", onchange: () => offer(picker.value) },
    h("option", { value: "", hidden: "" }, "Op…"),
    ...ops.map((name) => h("option", {}, name)),
  );
  const tabs = ["Data", "Parameter", "Backward"].map((words, i) =>
    button(words, () => offer(special[i])),
  );
  const doc = h("span", { class: "fl-doc" });
  const fields = h("div", { class: "fl-fields" });
  const palette = h("div", { class: "fl-palette" });
  const verdict = h("output", { class: "fl-preview" });
  const add = h("button", { class: "primary" }, "Add");
  const undo = button("Undo", () => kernel.ask("undo"));
  const code = codeBox();
  let what = special[0];
  /** @type {HTMLInputElement | undefined} */
  let focused;

  const inputs = () => [...fields.querySelectorAll("input")];
  const written = () => Object.fromEntries(inputs().map((input) => [input.name, input.value]));
  const preview = kernel.latest("preview", ({ ok, words }) => {
    verdict.className = `fl-preview ${ok ? "good" : ok === null ? "note" : "fault"}`;
    verdict.textContent = `${ok ? "✓ " : ok === null ? "" : "✕ "}${words.replaceAll("`", "")}`;
    add.disabled = !ok;
  });
  const check = () => preview(what, written());

  /** @param {string} name */
  function offer(name) {
    what = name;
    picker.value = ops.includes(name) ? name : "";
    tabs.forEach((tab, i) => (tab.ariaPressed = String(special[i] === name)));
    doc.textContent = catalogue[name].doc;
    fields.replaceChildren(
      ...catalogue[name].fields.map(({ name, hint, required }) => {
        const input = h("input", {
          name,
          placeholder: hint,
          autocomplete: "off",
          spellcheck: "false",
        });
        input.required = required;
        input.onfocus = () => (focused = input);
        return h("label", {}, name, input);
      }),
      add,
    );
    focused = undefined;
    palette.hidden = special.slice(0, 2).includes(name);
    check();
  }

  /** Put a variable in the field with the caret, or else in the first that needs one.
   * @param {string} identifier
   */
  function pick(identifier) {
    const empty = inputs().find((input) => input.required && !input.value);
    const target = focused ?? empty ?? inputs()[0];
    if (palette.hidden) return;
    const appends = target.placeholder.includes(",") && target.required && target.value;
    target.value = appends ? `${target.value}, ${identifier}` : identifier;
    focused = undefined;
    check();
  }

  kernel.watch(["_variables", "code"], () => {
    /** @type {[string, string, string][]} */
    const variables = kernel.get("_variables");
    palette.replaceChildren(
      variables.length ? "Pick an input" : "Add data or a parameter first",
      ...variables.map(([, identifier, type]) =>
        button(identifier, () => pick(identifier), h("span", {}, identifier, h("small", {}, type))),
      ),
    );
    undo.disabled = !variables.length;
    code.show(kernel.get("code"));
    offer(what);
  });
  kernel.watch(["selection"], () => {
    /** @type {string[][]} */
    const variables = kernel.get("_variables");
    const found = variables.find(([name]) => name === kernel.get("selection"));
    if (found && inputs().some((input) => input.required && !input.value)) pick(found[1]);
  });

  /** @param {Event} event */
  function onsubmit(event) {
    event.preventDefault();
    kernel.ask("add", what, written());
  }
  const kinds = h("span", { class: "fl-group" }, tabs[0], tabs[1], picker, tabs[2]);
  return h(
    "div",
    { class: "fl-builder" },
    h("div", { class: "fl-bar" }, kinds, doc, undo),
    h("form", { novalidate: "", onsubmit, oninput: check }, palette, fields, verdict),
    graphPanel(kernel).element,
    code.element,
  );
}
