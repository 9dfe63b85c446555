"""Fused kernels for CPUs, compiled when they are first used. They need no compiler on the machine."""
