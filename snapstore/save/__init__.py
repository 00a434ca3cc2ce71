"""Saving: from files, through hashing and dedup, to packs, a snapshot and a branch."""
