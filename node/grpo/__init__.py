"""GRPO as pure tensor functions."""
