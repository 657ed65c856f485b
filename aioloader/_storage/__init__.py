"""Bytes: local files, remote objects and the cache. It knows no format.

A format starts at ``storage.Storage``, which gives it the files of ``protocol``. These words are
used throughout:

- An *entry* is one file in the cache. It is a *block*, the bytes of one download; a *decoded*
  entry, which a function produces; or a *note*, such as an index that spares a later run a scan.
- A *pin* keeps an entry from eviction, and a *claim* is the right to fill it.
- A *hold* is a context that waits for room, fills the entries that a batch needs, and pins them
  until the batch is built.
"""
