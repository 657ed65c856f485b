import pytest

from aioloader._base.context import EXPENDABLE


@pytest.fixture(params=[False, True], ids=["in the caller", "in a worker"])
def either_process(request):
    """Files are read by system calls in the first, and through a mapping in the second."""
    token = EXPENDABLE.set(request.param)
    yield
    EXPENDABLE.reset(token)
