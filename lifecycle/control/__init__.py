"""The control plane: which sandboxes exist, which node runs each, and how they change state."""
