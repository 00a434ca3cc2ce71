"""The HTTP service: E2B's wire protocol, our own routes, and forwarding between nodes."""
