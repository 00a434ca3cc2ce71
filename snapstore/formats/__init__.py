"""The bytes of every stored object. Nothing here does I/O. docs/format.md is the specification."""
