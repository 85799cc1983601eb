"""The layers that families are made of.

A layer comes in three parts: the keys that it reads from the config, a spec that lists its tensors and costs without
allocating anything, and the loaded layer, which computes.
"""
