"""Namespaces, sockets, look-ups and dialling."""
