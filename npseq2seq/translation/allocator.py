"""Reusing memory from step to step, while every function stays pure."""

import numpy as np


def keep_freed_memory() -> None:
    """Have the C allocator keep a step's arrays for the next step, not return them to the system.

    Otherwise every step faults the same pages in again. glibc keeps up to twice the largest block
    that it has seen freed, if that was under 32 MiB (mallopt(3), M_MMAP_THRESHOLD). This block is
    never touched, so it costs no memory, and with other allocators it does nothing.
    """
    np.empty(31 << 20, np.uint8)
