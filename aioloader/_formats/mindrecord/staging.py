"""A hidden folder where a set's files are made, and from which they are published together."""

import contextlib
import os
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path

import msgspec


class Staging:
    """Holds a writer's staged files, which are not yet published, and its lock on the set.

    No system renames several files at once. So the files being replaced are kept, and a journal
    lists the new ones, until all are in place. After a failure in between, the writer puts the
    earlier files back. After ``kill -9``, the next writer of that set does.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._root = folder / f".{name}.writing"
        self._staged, self._earlier = self._root / "new", self._root / "earlier"
        self._journal = self._root / "journal.v1"
        lock = _claim(self._root, folder / name)
        self._release = weakref.finalize(
            self, _release, self._root, self._journal, lock, os.getpid()
        )
        try:
            self._roll_back()
            for stale in (self._staged, self._earlier):
                shutil.rmtree(stale, ignore_errors=True)
                stale.mkdir()
        except BaseException:
            self.close()
            raise

    def staged(self, name: str) -> Path:
        return self._staged / name

    def publish(self, names: Sequence[str], *, withdraw: str | None = None) -> None:
        """Move these staged files into place, in order.

        ``withdraw`` is removed first, so that a mix of two sets cannot pass for a whole one.
        """
        for name in names:
            _sync(self.staged(name))
        inodes = {name: self.staged(name).stat().st_ino for name in names}
        entry = self.staged(".journal")
        entry.write_bytes(msgspec.json.encode(inodes))
        _sync(entry)
        try:
            entry.replace(self._journal)
            for name in names:
                self._keep(name)
            if withdraw is not None:
                (self._folder / withdraw).unlink(missing_ok=True)
            for name in names:
                os.replace(self.staged(name), self._folder / name)
            with contextlib.suppress(OSError):  # Not every file system can sync a folder.
                _sync(self._folder)
        except BaseException:
            self._roll_back()
            raise
        self._journal.unlink()

    def close(self) -> None:
        """Give up the claim, and whatever was not published."""
        self._release()

    def _keep(self, name: str) -> None:
        path = self._folder / name
        if os.path.lexists(path):
            try:
                os.link(path, self._earlier / name, follow_symlinks=False)
            except OSError:  # The file system has no hard links.
                path.rename(self._earlier / name)

    def _roll_back(self) -> None:
        if not self._journal.exists():
            return
        inodes = msgspec.json.decode(self._journal.read_bytes(), type=dict[str, int])
        for name, inode in inodes.items():
            path, earlier = self._folder / Path(name).name, self._earlier / Path(name).name
            if os.path.lexists(path) and path.lstat().st_ino != inode:
                continue  # It was never replaced, or somebody has replaced it since.
            if os.path.lexists(earlier):
                earlier.replace(path)
            else:
                path.unlink(missing_ok=True)
        self._journal.unlink()


def _claim(root: Path, target: Path) -> int:
    """Return a descriptor whose lock the kernel drops when this process dies."""
    import fcntl

    if not root.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: its folder does not exist.")
    while True:
        root.mkdir(exist_ok=True)
        if root.is_symlink():
            raise FileExistsError(f"Cannot write {target}: the link {root} is in the way.")
        # The last holder may remove the folder at any point before we have the lock.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as cleanup:
            lock = os.open(root / "lock", os.O_RDWR | os.O_CREAT, 0o666)
            cleanup.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"Another writer is writing {target}.") from None
            if os.path.samestat(os.fstat(lock), os.stat(root / "lock")):
                cleanup.pop_all()
                return lock


def _release(root: Path, journal: Path, lock: int, owner: int) -> None:
    # A forked child owns no staged file, and a journal means earlier files are still there.
    if os.getpid() == owner and not journal.exists():
        for part in ("new", "earlier"):
            shutil.rmtree(root / part, ignore_errors=True)
        with contextlib.suppress(OSError):
            (root / "lock").unlink()
    os.close(lock)
    with contextlib.suppress(OSError):
        root.rmdir()


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
