import pytest


def pytest_itemcollected(item):
    # torch's advice about the number of cores depends on the machine.
    item.add_marker(pytest.mark.filterwarnings("ignore:This DataLoader will create"))
    item.add_marker(pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks"))
