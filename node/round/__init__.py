"""The steps of a round that the daemon and the lab share."""
