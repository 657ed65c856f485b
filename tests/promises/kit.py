"""Short ways to run a loader to its end, and to look at a real script from outside."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import traceback

import psutil

import aioloader as al


def local(dataset, batch_size=1, shuffle=None, **options):
    """Return a loader that starts no process, unless ``num_workers`` says so."""
    return al.DataLoader(dataset, batch_size, shuffle, **{"num_workers": 0, **options})


def plain(batch):
    """Return a batch as a list of samples, made of Python's own types."""
    if isinstance(batch, tuple | list):
        return list(zip(*map(plain, batch), strict=True))
    return batch.tolist()


def batches(loader):
    return [plain(batch) for batch in loader]


def epoch(dataset, batch_size=1, shuffle=None, *, state=None, **options):
    """Return the batches of one pass of a new loader."""
    with local(dataset, batch_size, shuffle, **options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        return batches(loader)


def flat(lists):
    return [item for some in lists for item in some]


def saved(loader):
    """Return a loader's state as it comes back from a file."""
    return json.loads(json.dumps(loader.state_dict()))


def told(error):
    """Return all that a user is shown of an error, notes included."""
    return "".join(traceback.format_exception_only(error))


def is_alive(pid):
    """An orphan that process 1 has not reaped yet runs nothing and holds nothing."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def script(folder, source, *, wrapper=(), **environment):
    """Run a script in a process group of its own, as a shell would."""
    path = folder / "train.py"
    path.write_text(textwrap.dedent(source))
    with subprocess.Popen(
        [*wrapper, sys.executable, path],
        cwd=folder,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, source, **options):
    with script(folder, source, **options) as process:
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, ""), errors
    return output
