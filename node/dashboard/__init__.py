"""The web page, the metrics and the health check. They only read a node's home."""
