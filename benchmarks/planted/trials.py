"""One trial of `check_gradients` for each seed. Even seeds are chains; odd ones, other models."""

from typing import NamedTuple

import numpy as np

import fluidnb as fl
from benchmarks.planted import chains, existing

# The names that the check may give each planted fault.
_NAMES = {"1%": {"factor"}, "elements": {"elements", "region"}}


class Trial(NamedTuple):
    report: fl.Report
    op: fl.Operator | None = None
    fault: str | None = None
    chain: chains.Chain | None = None

    @property
    def blamed(self):
        first = self.report.findings[0] if self.report.findings else None
        return first is not None and first.kind == "wrong_gradient" and first.op is self.op

    @property
    def named(self):
        return self.blamed and self.report.findings[0].mistake in _NAMES.get(
            self.fault, {self.fault}
        )

    @property
    def alarmed(self):
        return any(finding.severity == "fault" for finding in self.report.findings)


def correct(seed):
    if seed % 2:
        return Trial(fl.check_gradients(*existing.build(seed // 2)))
    chain = chains.draw(seed // 2, faulty=False)
    loss, feed, _ = chains.in_fluidnb(chain, None)
    return Trial(fl.check_gradients(loss, feed), chain=chain)


def faulty(seed):
    """None if the fault leaves every gradient as it was, to one part in 100,000."""
    chain = None
    if seed % 2:
        right = _gradients(*existing.build(seed // 2))
        loss, feed = existing.build(seed // 2)
        op, fault = existing.plant(loss, seed // 2)
    else:
        chain = chains.draw(seed // 2, faulty=True)
        right = _gradients(*chains.in_fluidnb(chain, None)[:2])
        loss, feed, op = chains.in_fluidnb(chain, fault := chain.fault)
    pairs = zip(_gradients(loss, feed), right, strict=True)
    if all(np.abs(a - b).max() <= 1e-5 * np.abs(b).max() for a, b in pairs):
        return None
    return Trial(fl.check_gradients(loss, feed), op, fault, chain)


def _gradients(loss, feed):
    trace = fl.trace(loss, feed)
    return [g for w in loss.program.parameters if (g := trace.grad(w)) is not None]
