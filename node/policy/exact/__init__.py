"""Exact arithmetic: passes, samples and updates whose bits are the same on every machine.

`docs/arithmetic.md` is the specification in words. Stored ledgers replay by these bits, so a change to any
of them needs a new `ARITHMETIC_VERSION`.
"""
