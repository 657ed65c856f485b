import pytest

from aioloader._base.context import restore_io_context, update_io_context
from tests.support.fixtures import server  # noqa: F401


@pytest.fixture(params=[False, True], ids=["in the caller", "in a worker"])
def either_process(request):
    """Files are read by system calls in the first, and through a mapping in the second."""
    token = update_io_context(mmap_allowed=request.param)
    yield
    restore_io_context(token)
