"""Builds and caches what a guest boots from: kernel, initrd and root disk."""
