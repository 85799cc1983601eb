"""Measurements of speed, routing and resilience. They are no part of the package."""
