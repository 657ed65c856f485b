"""Opening an HDF5 array in another process, since h5py's objects cannot be pickled."""

from typing import Any

DRIVERS_WITH_A_PATH = ("sec2", "stdio")
"""The drivers under which a file's name is enough to open it again."""


def open_hdf5_array(path: str, name: str) -> Any:
    """Return the ``h5py.Dataset`` of this name in a file, for reading."""
    import h5py

    try:
        file = h5py.File(path, "r")
    except OSError:  # The script has the file open for writing.
        file = h5py.File(path, "r", locking=False)
    return file[name]
