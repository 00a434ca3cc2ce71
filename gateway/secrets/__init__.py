"""Puts credentials into requests, and masks them in responses."""
