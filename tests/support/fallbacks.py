"""Watching for errors that a fast path has handed over to a slower one.

A test that plants such an error declares it with ``@pytest.mark.falls_back(pattern)``. The pattern
is looked for in the whole record, traceback included. Best name the error, since timing may decide
which fast path meets it.
"""

import contextlib
import logging
import re

from aioloader._base.errors import logger

# These depend on the kernel, or on a race with the faults that tests plant in a cache.
_ALWAYS_EXPECTED = (
    "SCHED_BATCH was refused",
    "The download process left a request undone",
    "LostEntryError",
)


class _Recorder(logging.Handler):
    def __init__(self):
        super().__init__()
        self.texts = []

    def emit(self, record):
        self.texts.append(self.format(record))  # The record would keep its frames alive.


@contextlib.contextmanager
def expecting(*patterns):
    """Fail on exit if this process or its workers have logged any other fallback."""
    recorder, before = _Recorder(), (logger.level, logger.propagate, logger.handlers)
    logger.setLevel(logging.DEBUG)
    logger.propagate, logger.handlers = False, [recorder]
    try:
        yield
    finally:
        logger.setLevel(before[0])
        logger.propagate, logger.handlers = before[1:]
    expected = re.compile("|".join([*patterns, *_ALWAYS_EXPECTED]))
    if unexpected := [text for text in recorder.texts if not expected.search(text)]:
        raise AssertionError(
            "A fast path failed. If the test means it to, mark the test with "
            f'@pytest.mark.falls_back("the error").\n{unexpected[0]}'
        )
