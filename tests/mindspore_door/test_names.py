import sys

import pytest

import aioloader.mindspore as ds
from tests.mindspore_door.sets import ids


def test_zip_joins_a_tuple_of_datasets(plain):
    twin = plain.project("id").rename("id", "twin").skip(7)
    assert ids(ds.zip((plain, twin)), "twin") == [7, 8, 9]
    with pytest.raises(ValueError, match="at least two"):
        ds.zip((plain,))
    with pytest.raises(TypeError, match="not list"):
        ds.zip((plain, [1]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("numa_enable", True),
        ("enable_shared_mem", False),
        ("enable_autotune", True),
        ("autotune_interval", 10),
        ("auto_num_workers", True),
        ("auto_offload", True),
        ("enable_watchdog", False),
        ("fast_recovery", False),
        ("monitor_sampling_interval", 5),
        ("multiprocessing_timeout_interval", 5),
        ("multiprocessing_start_method", "spawn"),
    ],
)
def test_a_tuning_setting_is_checked_and_kept(name, value):
    getter, setter = (getattr(ds.config, f"{verb}_{name}") for verb in ("get", "set"))
    assert getter() != value
    setter(value)
    with pytest.raises(TypeError):
        setter(1.5)
    assert getter() == value


@pytest.mark.parametrize(("module", "name"), [(ds, "vision"), (ds.config, "set_debug_mode")])
def test_without_mindspore_the_error_for_one_of_its_names_says_so(module, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "mindspore", None)
    with pytest.raises(AttributeError, match=f"'{name}'.*MindSpore, which is not installed"):
        getattr(module, name)
