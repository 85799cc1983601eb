"""Copying a lease's pages from one cache to another."""
