"""Numeric against analytic gradients. `checking` is the way in."""
