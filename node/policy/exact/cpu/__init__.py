"""Fused kernels for CPUs, compiled when they are first used. They need no compiler on the machine.

They are written on llvmlite, because they can then share the specification's formulas and reach 16-bit
multiplication. They compile in about a second, so they need no cache on disk.
"""
