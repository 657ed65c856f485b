"""A worker's death costs no sample, and a sample that kills or stalls workers is named."""

import os
import signal
import sys
import threading

import psutil
import pytest

import aioloader as al
from tests.promises.datasets import (
    Gate,
    Once,
    Trapped,
    die,
    fail,
    hang,
    kill_fork_server,
    segfault,
    with_draw,
    with_global_draws,
)
from tests.promises.kit import batches, epoch, flat, is_alive, local, plain, told
from tests.support.leaks import wait_for


def augmented(data):
    return al.ConcatDataset([data]).random_map(with_draw).map(with_global_draws)


@pytest.fixture(scope="module")
def undisturbed():
    return epoch(augmented(range(40)), 4, True, num_workers=1)


@pytest.mark.parametrize("crash", [die, segfault, kill_fork_server])
def test_a_crash_changes_no_batch(tmp_path, undisturbed, crash):
    data = augmented(Trapped(40, {17}, Once(tmp_path, crash)))
    with local(data, 4, True, num_workers=2) as loader:
        assert batches(loader) == undisturbed
        assert loader.stats().restarts == (2 if crash is kill_fork_server else 1)


def test_workers_and_their_fork_server_may_be_killed_between_epochs():
    with local(range(20), 4, num_workers=2, persistent_workers=True) as loader:
        expected = batches(loader)
        [fork_server] = [one for one in psutil.Process().children() if one.children()]
        for victims in (fork_server.children(), [fork_server]):
            for victim in victims:
                victim.kill()
            assert batches(loader) == expected


def test_a_worker_killed_twice_at_one_sample_convicts_nobody(tmp_path):
    gate, killed = Gate(tmp_path), set()
    with local(Trapped(6, {3}, gate), 2, num_workers=1, on_error="skip") as loader:
        steps = iter(loader)
        first = plain(next(steps))
        for _ in range(2):
            [pid] = wait_for(lambda: gate.arrivals() - killed)
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
        gate.open()
        assert flat([first, *batches(steps)]) == list(range(6))


@pytest.mark.parametrize(
    ("crash", "cause"), [(segfault, "SIGSEGV"), (lambda: sys.exit(3), "exited with code 3")]
)
def test_a_sample_that_keeps_killing_workers_is_named_with_the_cause(crash, cause):
    seen = []
    with pytest.raises(al.WorkerError, match=f"{cause} .* sample 7"):
        seen.extend(map(plain, local(Trapped(20, {7}, crash), 3, num_workers=2)))
    assert flat(seen) == list(range(6))


def test_the_killer_is_found_inside_a_bulk_read():
    class Bulk(Trapped):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(al.WorkerError, match=r"SIGKILL .* sample 7"):
        epoch(Bulk(20, {7}, die), 10, num_workers=1)


@pytest.mark.slow
def test_skip_covers_samples_that_kill_workers():
    killers = set(range(0, 60, 2))
    with local(Trapped(60, killers, die), 4, num_workers=2, on_error="skip") as loader:
        assert flat(batches(loader)) == list(range(1, 60, 2))
        assert loader.stats().skipped == sorted(killers)


def test_a_collate_fn_that_kills_workers_is_never_skipped():
    with pytest.raises(al.WorkerError, match="the batch that starts with sample 0"):
        epoch(range(4), 2, num_workers=1, on_error="skip", collate_fn=lambda _: die())


def test_a_fork_server_that_keeps_dying_ends_in_an_error():
    with pytest.raises(al.WorkerError, match=r"parent process.*SIGKILL"):
        epoch(Trapped(4, {0}, kill_fork_server), num_workers=1)


@pytest.mark.slow
def test_workers_that_cannot_start_say_why():
    with pytest.raises(KeyError, match="no such label"):
        epoch(range(4), num_workers=2, worker_init_fn=lambda _: fail())
    with pytest.raises(al.WorkerError, match=r"SIGKILL.* while starting"):
        epoch(range(4), num_workers=2, worker_init_fn=lambda _: die())


def test_a_timeout_kills_the_stuck_worker_and_names_the_sample(tmp_path):
    gate = Gate(tmp_path)
    with pytest.raises(TimeoutError) as caught:
        epoch(Trapped(20, {7}, gate), 4, num_workers=2, timeout=0.7)
    assert "sample 7 took more than timeout=0.7" in told(caught.value)
    assert [is_alive(pid) for pid in gate.arrivals()] == [False]


def test_skip_covers_a_timeout():
    with local(Trapped(8, {5}, hang), 4, num_workers=1, timeout=0.7, on_error="skip") as loader:
        assert batches(loader) == [[0, 1, 2, 3], [4, 6, 7]]
        assert loader.stats().skipped == [5]


def test_a_timeout_names_the_sample_without_workers_too():
    released = threading.Event()
    try:
        with pytest.raises(TimeoutError, match="sample 5"):
            epoch(Trapped(8, {5}, released.wait), 4, timeout=0.5)
    finally:
        released.set()
