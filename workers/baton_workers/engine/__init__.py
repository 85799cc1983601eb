"""Which tokens each step computes, and what becomes of them. No tensors, no text and no HTTP."""
