"""What a node keeps on disk: its home, ledger and checkpoint."""
