"""Checks whether this machine can run a swarm, and changes nothing in doing so."""
