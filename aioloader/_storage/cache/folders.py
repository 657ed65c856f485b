"""Making a cache's folder, which only its owner can read until they share it."""

import contextlib
import os
import stat


def make_folder(folder: str) -> None:
    """Make the folder of entries and, if need be, the cache's own folder that it is in.

    A new cache's own folder is closed to other users, and what is in it follows the umask, so
    one ``chmod`` shares it. A folder that was there already keeps its mode, and if others can
    enter that, the folder of entries is the one to keep them out.
    """
    outer = os.path.dirname(folder)
    os.makedirs(outer, mode=0o700, exist_ok=True)
    outer_mode = os.stat(outer).st_mode
    with contextlib.suppress(FileExistsError):
        if not outer_mode & (stat.S_IXGRP | stat.S_IXOTH):
            os.mkdir(folder)
            return
        os.mkdir(folder, 0o700)
        if invited := _invited(outer_mode):
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                os.chmod(folder, 0o700 | invited | outer_mode & stat.S_ISGID)


def _invited(outer_mode: int) -> int:
    """Return the permissions for those with whom a folder was shared on purpose.

    A group's right to write may be only the work of a umask, so it takes the setgid bit too.
    Without that, the new folder would also belong to its maker's group, which may be another.
    Everyone can write in a folder like ``/tmp``, whose sticky bit says that they are strangers.
    """
    if outer_mode & stat.S_ISVTX:
        return 0
    if outer_mode & stat.S_IWOTH:
        return stat.S_IRWXG | stat.S_IRWXO
    return stat.S_IRWXG if outer_mode & stat.S_IWGRP and outer_mode & stat.S_ISGID else 0


def share_like_folder(fd: int, folder: str) -> None:
    """Let whoever may write in a folder write this file of it too, whatever the umask."""
    writers = os.stat(folder).st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    mode = stat.S_IMODE(os.fstat(fd).st_mode)
    if writers & ~mode:
        with contextlib.suppress(PermissionError):  # It is another user's file.
            os.fchmod(fd, mode | writers | writers << 1)
