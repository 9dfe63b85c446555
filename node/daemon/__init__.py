"""A member of a real swarm: the round loop and what feeds it."""
