"""The swarm's rules. No I/O, clock or torch, so all of it can be simulated."""
