"""Data sets and rewards."""
