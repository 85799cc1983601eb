"""The model loop: schedule a step, run it, take in its result."""
