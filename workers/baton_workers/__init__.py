"""Prefill and decode workers, and the cache that they share."""
