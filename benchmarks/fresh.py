"""Running a measurement where nothing has run before."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor


def fresh(function, *arguments):
    """Return ``function(*arguments)``, called in a new interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def medians(rounds, function, *arguments):
    """Call it afresh in each round, and return the median of each of the figures it returns."""
    results = [fresh(function, *arguments) for _ in range(rounds)]
    return [statistics.median(figures) for figures in zip(*results, strict=True)]
