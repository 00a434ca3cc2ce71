"""Looking after a whole store: collection, verification and repair."""
