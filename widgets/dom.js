/** Building elements. Strings become text nodes, so a name is never taken for markup. */

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Record<string, string | number | EventListener>} [attributes] `onclick` and the like listen
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[K]}
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, String(value));
  }
  element.append(...children);
  return element;
}

/**
 * @param {string} label for screen readers and the tooltip
 * @param {() => unknown} onclick
 * @param {Node | string} [face]
 */
export function button(label, onclick, face = label) {
  return h("button", { type: "button", title: label, "aria-label": label, onclick }, face);
}

/** @param {string} path on a grid of 16 by 16 */
export function icon(path) {
  const holder = h("span", { class: "fl-icon" });
  holder.innerHTML = `<svg viewBox="0 0 16 16" aria-hidden="true"><path d="${path}"/></svg>`;
  return holder;
}

/** A labelled drop-down list. It hides while there is nothing to choose between.
 * @param {string} label
 * @param {(value: string) => unknown} onchange
 */
export function choice(label, onchange) {
  const select = h("select", { "aria-label": label, onchange: () => onchange(select.value) });
  const element = h("label", { class: "fl-field" }, label, select);
  /**
   * @param {[string, string][]} options each a value and its words
   * @param {string} value
   */
  function show(options, value) {
    select.replaceChildren(...options.map(([key, words]) => h("option", { value: key }, words)));
    select.value = value;
    element.hidden = options.length < 2;
  }
  return { element, select, show };
}

/** A drop-down list of check boxes.
 * @param {string} label
 * @param {(values: string[]) => unknown} onchange
 */
export function checklist(label, onchange) {
  const summary = h("summary");
  const list = h("div", { class: "fl-menu" });
  const element = h("details", { class: "fl-checklist" }, summary, list);
  list.onchange = () => {
    const boxes = [...list.querySelectorAll("input")];
    onchange(boxes.filter((box) => box.checked).map((box) => box.value));
  };
  element.addEventListener("pointerleave", () => (element.open = false));
  /**
   * @param {[string, string][]} options
   * @param {string[]} values
   */
  function show(options, values) {
    const chosen = new Set(values);
    summary.textContent = `${label}: ${chosen.size} of ${options.length}`;
    list.replaceChildren(
      ...options.map(([value, words]) => {
        const box = h("input", { type: "checkbox", value });
        box.checked = chosen.has(value);
        return h("label", {}, box, words);
      }),
    );
  }
  return { element, show };
}

/** Python to copy out. */
export function codeBox() {
  const code = h("pre");
  const copy = button("Copy", () => {
    // The clipboard API is missing on a plain http server; copying a selection works everywhere.
    getSelection()?.selectAllChildren(code);
    copy.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  });
  /** @param {string} text */
  function show(text) {
    code.textContent = text;
    copy.textContent = "Copy";
  }
  return { element: h("div", { class: "fl-code" }, code, copy), show };
}

/** The nearest element around an event's target that matches.
 * @param {Event} event
 * @param {string} selector
 * @returns {HTMLElement | null}
 */
export function closest(event, selector) {
  return event.target instanceof Element ? event.target.closest(selector) : null;
}

/** @param {number} value @param {number} low @param {number} high */
export function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}
