"""libp2p, the DHT and gRPC. The only package that imports hivemind."""
