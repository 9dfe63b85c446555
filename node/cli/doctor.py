"""`doctor`: whether this machine can run a swarm's manifest."""


def doctor() -> None:
    raise NotImplementedError
