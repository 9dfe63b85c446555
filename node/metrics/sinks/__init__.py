"""Sends a run's figures to TensorBoard and to Weights & Biases."""
