"""Training many models: one on each core, each on one thread, so that results repeat exactly."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def on_each_core(work, jobs, workers=2):
    """`map(work, jobs)`, in processes that read their thread count afresh."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(workers, mp_context=get_context("spawn")) as pool:
        yield from pool.map(work, jobs)


def print_header(*names):
    print_row(*names)
    print("|" + "---|" * len(names))


def print_row(*cells):
    """A line of a Markdown table, with floats to one decimal."""
    texts = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)
