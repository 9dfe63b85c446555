"""Equality of LaTeX answers: `tokens` splits a text, `parser` reads it, and `equality` compares values.

Rational values are exact. Others have 80 digits, and are equal if 60 agree. Expressions are compared at seven
fixed points. Limits on size and work take the place of a clock, on which members could disagree.

math-verify is not used, because it pays for hedges such as `3 or 4`, and relies on timeouts. SymPy, which it
builds on, has no bound on its work.
"""
