"""`inspect`: a round's completions, from the ledger."""


def inspect() -> None:
    raise NotImplementedError
