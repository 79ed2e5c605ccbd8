"""Finding the one slip in a user's rule: a step of the kernel that it skips, or a typing error.

Both searches try small changes on a few real values. A changed kernel whose slope is what the rule
gives shows what the rule's author overlooked; a changed rule that gives the numeric slope shows
what they should have typed.
"""

from fluidnb.debugger.evidence import Evidence
from fluidnb.debugger.report import Mistake
from fluidnb.debugger.slips import in_kernel, in_rule, opaque
from fluidnb.debugger.slips.sample import sample_of


def find_slip(evidence: Evidence, labels: list[str]) -> Mistake | None:
    if (sample := sample_of(evidence)) is None:
        return None
    kernel = in_kernel.kernel_trial(sample)
    found = in_kernel.overlooked(sample, kernel) if kernel else None
    return (
        found
        or in_rule.mistyped(sample, kernel)
        or opaque.confused(evidence, labels[evidence.index])
    )
