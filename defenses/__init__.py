"""One defense a file, found through the dgrpo.defenses entry points."""
