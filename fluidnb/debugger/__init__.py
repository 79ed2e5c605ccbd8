"""Trace, check and diagnose: plain data that prints in a terminal. The views only draw it."""

from fluidnb.debugger.check.checking import GradientCheck, check_gradients, check_op
from fluidnb.debugger.check.comparison import Comparison
from fluidnb.debugger.check.slopes import Verdict
from fluidnb.debugger.diagnosis.diagnosing import diagnose
from fluidnb.debugger.report import Finding, Report
from fluidnb.debugger.tracing import Trace, trace

__all__ = [
    "Comparison",
    "Finding",
    "GradientCheck",
    "Report",
    "Trace",
    "Verdict",
    "check_gradients",
    "check_op",
    "diagnose",
    "trace",
]
