/** The report view. Python writes its markup; this keeps it in step with the selection. */

import { h } from "./dom.js";

/** @param {import("./kernel.js").Kernel} kernel */
export function reportPanel(kernel) {
  const findings = h("div");
  const subjects = h("nav", { class: "fl-subjects" });
  const plots = h("div", { class: "fl-plots" });
  const comparison = h("div", { class: "fl-comparison" }, h("div", {}, subjects), plots);
  kernel.watch(["_findings"], () => (findings.innerHTML = kernel.get("_findings")));
  kernel.watch(["_subjects", "_plots"], () => {
    const place = [...subjects.children].indexOf(/** @type {Element} */ (document.activeElement));
    subjects.innerHTML = kernel.get("_subjects");
    plots.innerHTML = kernel.get("_plots");
    comparison.hidden = !kernel.get("_plots");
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
