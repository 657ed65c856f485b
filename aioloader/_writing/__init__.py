"""``write`` and ``awrite``, which run a dataset once and store each result exactly once.

The input is cut into *units*, which follow from the data alone, and each unit becomes one *part*
of a folder. The files, from the outside in:

- ``api`` checks the arguments, and feeds a loader's batches to an ``Output``.
- ``units`` has the cursors that give that loader the rows of this rank's missing units.
- ``output`` gathers the batches into parts, which ``formats`` and ``parquet`` encode.
- ``ledger`` knows from the folder's records what is done, and ``identity`` which job that is.
- ``folders`` puts a file on a disk or in a bucket, in one move.
"""

from aioloader._writing.api import awrite, write

__all__ = ["awrite", "write"]
