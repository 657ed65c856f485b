"""The pool on Pythons and machines that differ from the usual: their calls, CPUs and limits."""

import errno
import math
import os
import resource
import subprocess
import sys
import textwrap
from platform import machine

import pytest

import aioloader as al
from aioloader._workers import choice
from tests.support import leaks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The pool is for Linux.")


def has_shared_memory():
    return any("memfd:aioloader-batches" in target for target in leaks.descriptors())


def test_the_pool_runs_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with al.DataLoader(range(4), 2, num_workers=1) as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [0, 1]
        assert has_shared_memory()


def refuse_memfds(monkeypatch, code):
    def memfd_create(name):
        raise OSError(code, f"memfd_create failed: {os.strerror(code)}")

    monkeypatch.setattr(choice, "memfd_create", memfd_create)
    monkeypatch.setattr(choice, "_warned_of_fallback", False)


def test_linux_says_once_why_it_falls_back(monkeypatch):
    refuse_memfds(monkeypatch, errno.EPERM)
    with pytest.warns(RuntimeWarning, match="memfd_create failed: Operation not permitted"):
        assert len(list(al.DataLoader(range(4), 2, num_workers=1))) == 2
    list(al.DataLoader(range(4), 2, num_workers=1))  # A second warning would fail the test.


@pytest.mark.skipif(machine() != "x86_64", reason="The filter has x86's call number.")
def test_a_seccomp_profile_that_refuses_memfds_gives_batches_and_one_warning():
    code = """
        import ctypes, struct, warnings

        load_call, jump_if_equal, answer, eperm, allow = 0x20, 0x15, 0x06, 0x50001, 0x7FFF0000
        steps = [
            (load_call, 0, 0, 0), (jump_if_equal, 0, 1, 319),
            (answer, 0, 0, eperm), (answer, 0, 0, allow),
        ]
        rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in steps))
        prctl = ctypes.CDLL(None).prctl
        prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p, *[ctypes.c_ulong] * 2]
        no_new_privileges, set_seccomp, by_filter = 38, 22, 2
        profile = struct.pack("HP", len(steps), ctypes.addressof(rules))
        assert prctl(no_new_privileges, 1, None, 0, 0) == 0
        assert prctl(set_seccomp, by_filter, profile, 0, 0) == 0

        import aioloader as al

        warnings.simplefilter("always")
        for _ in range(2):
            print(*al.DataLoader(range(4), 2, num_workers=1))
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "[0 1] [2 3]\n" * 2, done.stderr
    assert done.stderr.count("memfd_create failed: Operation not permitted") == 1


def test_a_shortage_of_descriptors_is_no_reason_to_fall_back(monkeypatch):
    refuse_memfds(monkeypatch, errno.EMFILE)
    assert choice.pool_can_run()


@pytest.mark.parametrize(
    ("mine", "launchers", "ranks", "expected"),
    [
        pytest.param(16, 16, 8, 2, id="the ranks share a cpuset"),
        pytest.param(16, 128, 8, 16, id="each rank is pinned"),
        pytest.param(4, 16, 4, 4, id="each rank is pinned within a cpuset"),
        pytest.param(32, 64, 8, 8, id="the ranks are pinned to two NUMA nodes"),
        pytest.param(3, 128, 1, 3, id="one rank is pinned"),
        pytest.param(2, 2, 8, 1, id="there are more ranks than CPUs"),
    ],
)
@pytest.mark.parametrize(
    "variable",
    ["LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"],
)
def test_ranks_divide_the_cpus_they_share(monkeypatch, variable, mine, launchers, ranks, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else mine))
    monkeypatch.setattr(choice, "_QUOTA", math.inf)
    monkeypatch.setenv(variable, str(ranks))
    assert choice.default_size() == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "1"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "2"}, 4),
        pytest.param({"SLURM_STEP_TASKS_PER_NODE": "1", "LOCAL_WORLD_SIZE": "4"}, 4, id="torchrun"),
        pytest.param({"SLURM_NTASKS_PER_NODE": "8", "SLURM_TASKS_PER_NODE": "8"}, 16, id="sbatch"),
    ],
)
def test_slurms_count_is_that_of_this_node_and_step(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    monkeypatch.setattr(choice, "_QUOTA", math.inf)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert choice.default_size() == expected


@pytest.mark.parametrize(("ranks", "expected"), [("", 8), ("2", 4), ("1000", 1)])
def test_ranks_divide_a_quota(monkeypatch, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12))
    monkeypatch.setattr(choice, "_QUOTA", 8)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert choice.default_size() == expected


def test_a_wrapper_script_is_not_taken_for_the_launcher():
    code = "from aioloader._workers import choice; print(choice._LAUNCHER)"
    wrapper = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, code]
    printed = subprocess.check_output(wrapper, env={**os.environ, "LOCAL_WORLD_SIZE": "2"})
    assert int(printed) == os.getpid()


def v1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "150000 100000", "a/cpu.max": "800000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/a:b", {"a:b/cpu.max": "100000 100000"}, 1),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/a", {"a/cpu.max": "max 100000", "other/cpu.max": "100000 100000"}, math.inf),
        ("2:cpu,cpuacct:/a/b\n1:cpuset:/c\n0::/", v1("a/b", "-1") | v1("a", "500000"), 5),
        ("2:cpu:/a\n1:cpuset:/c", v1("a", "600000") | v1("c", "100000"), 6),
        ("1:cpu,cpuacct:/docker/seen-as-the-top", v1(".", "700000"), 7),
        ("", {}, math.inf),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, groups, files, expected):
    tree = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert choice._quota(str(tmp_path)) == expected


def test_a_limit_on_file_sizes_is_an_error_that_names_it():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (32 << 20, before[1]))  # Half of one slot.
    try:
        with pytest.raises(OSError, match="ulimit -f unlimited"):
            list(al.DataLoader(range(4), 2, num_workers=1, on_error="skip"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
