"""Saying what is wrong with a wrong rule.

`patterns` reads the two gradients: a sign, a factor, a transpose, a region. Where that does not say
what to change, small changes are tried on a few real values. A cut kernel whose slope is what the
rule gives shows what its author overlooked; an edited rule that gives the numeric slope shows what
they should have typed.
"""

from fluidnb.debugger.check.evidence import Evidence
from fluidnb.debugger.check.mistakes import in_kernel, in_rule, opaque
from fluidnb.debugger.check.mistakes.patterns import pattern_of
from fluidnb.debugger.check.mistakes.sample import sample_of
from fluidnb.debugger.report import Mistake


def name_mistake(evidence: Evidence, labels: list[str], also_wrong: list[int]) -> list[Mistake]:
    """What the error looks like; then, where known, what was overlooked and what to type.

    `labels` name the op's inputs.
    """
    pattern = pattern_of(evidence, labels, also_wrong)
    slips = _slips(evidence, labels) if pattern.is_vague else []
    return slips if slips and pattern.name == "unknown" else [pattern, *slips]


def _slips(evidence: Evidence, labels: list[str]) -> list[Mistake]:
    if unchanged := opaque.passed_through(evidence):
        return [unchanged]
    overlooked = mistyped = None
    if sample := sample_of(evidence):
        kernel = in_kernel.kernel_trial(sample)
        overlooked = in_kernel.overlooked(sample, kernel) if kernel else None
        mistyped = in_rule.mistyped(sample, kernel)
    return [*filter(None, (overlooked, mistyped or opaque.confused(evidence, labels)))]
