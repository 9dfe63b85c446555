"""Exact arithmetic: passes, samples and updates whose bits are the same on every machine.

`docs/arithmetic.md` gives the idea. The specification is this package without `cpu` and `cuda`, and its rules
stand in the docstrings of `formulas`, `doubles`, `plain`, `choice`, `units`, `learner` and `optimiser`.
Stored ledgers replay by these bits, so a change to any of them needs a new `ARITHMETIC_VERSION`. The monitors
decide no token or weight, so the last digits of their means may differ between machines.
"""
