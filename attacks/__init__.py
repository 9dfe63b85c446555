"""Drills: one attack a file, found through the dgrpo.attacks entry points."""
