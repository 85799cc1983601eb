"""Clients of a running server: `baton chat` and `baton bench`."""
