"""CPU time and memory of this process and its descendants. Linux only."""

import contextlib
import resource
import threading
import time
from collections import Counter

import psutil


def _tree():
    this = psutil.Process()
    return [this, *this.children(recursive=True)]


def cpu_seconds():
    """Return the CPU time so far, that of descendants which have ended included."""
    return time.process_time() + descendants_cpu_seconds()


def descendants_cpu_seconds():
    # A process that ends hands its time to its parent, so the count starts again if one did.
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):
            tree = _tree()
            ended = resource.getrusage(resource.RUSAGE_CHILDREN)
            running = sum(sum(process.cpu_times()[:4]) for process in tree[1:])
            if all(process.is_running() for process in tree):
                return running + ended.ru_utime + ended.ru_stime


def memory():
    """Return the proportional set size in bytes, with and without file-backed pages."""
    sizes = Counter()
    for process in _tree():
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/smaps_rollup") as file:
            for name, kibibytes, *_ in map(str.split, file):
                if name.startswith("Pss"):
                    sizes[name] += int(kibibytes) << 10
    return sizes["Pss:"], sizes["Pss:"] - sizes["Pss_File:"]


@contextlib.contextmanager
def sampling(read, interval=0.02):
    """Yield a list, which fills with the results of ``read()`` until the block ends."""
    readings, done = [], threading.Event()

    def sample():
        while not done.wait(interval):
            readings.append(read())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
    readings.append(read())


def settle():
    """Wait out NumPy's math threads, which spin for a tenth of a second after their import."""
    time.sleep(0.2)
