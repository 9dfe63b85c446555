"""Fused kernels for CUDA, in Triton. Products run on float16 tensor cores, with float32 sums."""
