"""The round in one process, with virtual peers and no network."""
