"""Grading a class: students' code runs in kernels, and every verdict is reached outside them."""
