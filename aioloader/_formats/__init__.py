"""The formats, which turn the bytes of files into samples. Each has a node and a ``read_NAME``."""

# What ends the names of the indexes that `aioloader index` writes among a user's data files.
SIDECAR_SUFFIX = ".aioidx"
MANIFEST_SUFFIX = ".aiomanifest"
