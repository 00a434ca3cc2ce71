"""The egress gateway: the only way from a guest to the world. `gateway.server.Gateway` is the entry."""
