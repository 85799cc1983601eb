"""Model families, the layers that they share, and reading their checkpoints."""
