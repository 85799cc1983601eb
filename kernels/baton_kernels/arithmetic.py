"""Integer rounding. This module does not import torch, so the cache process can use it.

Launchers use it too, since Triton's functions for the same are much slower on the host.
"""


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
