"""The dgrpo node."""
