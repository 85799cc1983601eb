"""Tensor operations, one folder a family.

In each folder `interface.py` states the signatures, `reference.py` holds the plain torch twins (the CPU path and
the test oracle), and `choose.py` picks the back end for a device and a shape.
"""
