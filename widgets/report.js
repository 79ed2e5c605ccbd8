/** The report view. Python writes its markup; this keeps it in step with the selection. */

import { clamp, h } from "./dom.js";

/** @param {import("./kernel.js").Kernel} kernel */
export function reportPanel(kernel) {
  const findings = h("div");
  const subjects = h("nav", { class: "fl-subjects" });
  const plots = h("div", { class: "fl-plots" });
  const comparison = h("div", { class: "fl-comparison" }, h("div", {}, subjects), plots);
  kernel.watch(["_findings"], () => (findings.innerHTML = kernel.get("_findings")));
  kernel.watch(["_plots"], () => {
    plots.innerHTML = kernel.get("_plots");
    comparison.hidden = !kernel.get("_plots");
  });
  function revealChosen() {
    const row = subjects.querySelector("[aria-pressed=true]");
    if (!(row instanceof HTMLElement)) return;
    const lowest = row.offsetTop + row.offsetHeight - subjects.clientHeight;
    subjects.scrollTop = clamp(subjects.scrollTop, lowest + 6, row.offsetTop - 24);
  }
  // Python sends the list together with new plots, in either order.
  kernel.watch(["_plots"], () => requestAnimationFrame(revealChosen));
  // The other parameters are compared one by one, and only once somebody can see the result.
  const seen = new IntersectionObserver(async (entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    seen.disconnect();
    revealChosen();
    while (subjects.isConnected && (await kernel.ask("compare_next")));
  });
  seen.observe(comparison);
  kernel.onClose(() => seen.disconnect());
  kernel.watch(["_subjects"], () => {
    const place = [...subjects.children].indexOf(/** @type {Element} */ (document.activeElement));
    const fresh = h("div");
    fresh.innerHTML = kernel.get("_subjects");
    // A row that stays the same keeps its element, so that a click on it is not lost.
    [...fresh.children].forEach((row, i) => {
      const old = subjects.children[i];
      if (!old) subjects.append(row);
      else if (!old.isEqualNode(row)) old.replaceWith(row);
    });
    /** @type {HTMLElement | undefined} */ (subjects.children[place])?.focus({
      preventScroll: true,
    });
  });
  kernel.watch(["selection", "_findings"], () => {
    for (const finding of findings.querySelectorAll("button")) {
      const { selection } = JSON.parse(finding.dataset.set ?? "{}");
      finding.ariaPressed = String(selection !== null && selection === kernel.get("selection"));
    }
  });
  return h("div", { class: "fl-report" }, findings, comparison);
}
