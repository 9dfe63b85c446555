"""Asks a language model, here or behind an endpoint, whether a completion is sound."""
