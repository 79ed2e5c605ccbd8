"""Trace, check and diagnose: plain data that prints in a terminal. The views only draw it."""

from fluidnb.debugger.checking import GradientCheck, check_gradients, check_op
from fluidnb.debugger.comparison import Comparison
from fluidnb.debugger.diagnosing import diagnose
from fluidnb.debugger.report import Finding, Report
from fluidnb.debugger.slopes import Verdict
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
