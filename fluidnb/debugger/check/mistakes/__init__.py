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
    """What the error looks like, and then the slip behind it if that says more.

    `labels` name the op's inputs.
    """
    pattern = pattern_of(evidence, labels, also_wrong)
    if pattern.is_vague and (slip := _slip(evidence, labels)):
        return [slip] if pattern.name == "unknown" else [pattern, slip]
    return [pattern]


def _slip(evidence: Evidence, labels: list[str]) -> Mistake | None:
    if (found := opaque.passed_through(evidence)) or (sample := sample_of(evidence)) is None:
        return found
    kernel = in_kernel.kernel_trial(sample)
    found = in_kernel.overlooked(sample, kernel) if kernel else None
    return found or in_rule.mistyped(sample, kernel) or opaque.confused(evidence, labels)
