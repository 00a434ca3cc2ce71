"""Sandboxes on snapstore, behind the E2B protocol."""
