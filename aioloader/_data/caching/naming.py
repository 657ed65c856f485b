"""Working out, at open, how a dataset is cut into blocks and what their entries are called."""

import functools
import os
from typing import Any

from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.context import io_context
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.layout import Layout
from aioloader._data.blocks import Reading, RowBlocks, Skipped, read_block, with_skips
from aioloader._data.caching import first_names
from aioloader._data.caching import key as keying
from aioloader._data.caching.block import encoded
from aioloader._data.caching.envelope import secret_from
from aioloader._data.caching.freshness import names_in
from aioloader._data.caching.origins import Origins
from aioloader._data.caching.store import Notes
from aioloader._data.node import Node
from aioloader._data.reading import blame, mark_final, read_in_process
from aioloader._storage.cache.api import Cache

_TOLERANT = Reading(tolerance="any")


class Naming:
    """The blocks of a dataset, and the names of their entries.

    A name starts with a digest of the maps or the key. With ``origins``, it goes on with a digest
    of the block's rows, and otherwise with the block's number.
    """

    def __init__(
        self, blocks: RowBlocks, digest: str | None = None, origins: Origins | None = None
    ) -> None:
        self.blocks, self._origins = blocks, origins
        self.digest = digest or os.urandom(16).hex()
        self._endings: dict[int, str] = {}
        self._salt = b""
        self._code: bytes | None = None
        self.row_bytes: list[int] = []
        """The stored sizes of the samples that were computed at open."""

    def __call__(self, block: int) -> str:
        if self._origins is None:
            return f"{self.digest}-{keying.KIND}-{block}"
        if block not in self._endings:
            self._endings[block] = self._origins.name(self.blocks.keys(block), self._salt)
        return f"{self.digest}-{keying.KIND}-r{self._endings[block]}"

    @classmethod
    async def shared(
        cls, node: Node, layout: Layout, cache: Cache, key: str | None, notes: Notes
    ) -> "Naming":
        """Name blocks as every other run would. It adds to ``notes`` what it sees."""
        runner = io_context().coroutines or CoroutineRunner()
        with notes.taken():
            origins = await Origins.of(node, runner, key)
        numbered = await to_thread.run_sync(RowBlocks, layout)
        first_keys = numbered.keys(0)[: first_names.SAMPLES_IN_NAME]

        def read_first() -> list[Any]:
            with notes.taken():
                return [] if node.traits.is_async else read_block(node, first_keys, _TOLERANT)

        code = None
        if key is None and origins.are_files:
            identify = functools.partial(keying.identify_maps, node, read_first)
            code, samples = await runner.run_on_thread(identify)
        else:
            samples = await runner.run_on_thread(read_first)
        if key is None and not origins.are_files:
            keying.warn_of_no_identity("a source with no files has")
        row_bytes = await to_thread.run_sync(_row_bytes, node, first_keys, samples)

        names = await to_thread.run_sync(lambda: names_in(cache._folder()))
        earlier = first_names.digests_among(names)
        if key is None and code is None:
            naming = cls(numbered)
        elif key is not None and (
            digest := await _first_digest(node, key, numbered, samples, cache, earlier, runner)
        ):
            naming = cls(numbered, digest)
        else:
            naming = cls(
                await to_thread.run_sync(RowBlocks, layout, origins.block_rows), "", origins
            )
            # Without the salt, a name would let anyone test a guess at an encrypted row.
            naming._salt = secret_from(notes.keys) if notes.keys else b""
            naming._name_maps(node, key, code)
        naming.row_bytes = row_bytes
        keying.log_if_missed(cache, names, naming.digest)
        return naming

    def follow_maps(self, node: Node) -> bool:
        """Name the entries for the maps as they are now, if that is possible. It blocks."""
        if self._code is None or (code := keying.present_identity(node, self._code)) is None:
            return False
        self._name_maps(node, None, code)
        return True

    def _name_maps(self, node: Node, key: str | None, code: bytes | None) -> None:
        # A mismatch drops all entries with this digest, and must spare what coroutines gave.
        self._code, self.digest = code, keying.digest_of(key, code, node.traits.is_async)


def _row_bytes(node: Node, keys: Indices, samples: list[Any]) -> list[int]:
    sizes = []
    for key, sample in zip(keys.tolist(), samples, strict=False):
        try:
            if not isinstance(sample, Skipped):
                # What a second copy adds to a block is the sample's size, without the header's.
                sizes.append(len(encoded([sample, sample])) - len(encoded([sample])))
        except Exception as error:
            raise mark_final(blame(error, node, key)) from None
    return sizes


async def _first_digest(
    node: Node,
    key: str,
    blocks: RowBlocks,
    samples: list[Any],
    cache: Cache,
    digests: set[str],
    runner: CoroutineRunner,
) -> str | None:
    """Return the digest under which version 1 stored these samples, if it is among ``digests``."""
    if not digests:
        return None
    digest_for = await to_thread.run_sync(first_names.digester, node, key, blocks)
    if node.traits.is_async:
        # A first block has the samples that went into its name, so no coroutine need be paid for.
        stored = {
            one: await to_thread.run_sync(first_names.stored_samples, cache._folder(), one)
            for one in digests
        }
        for digest, first in stored.items():
            if first is not None and digest_for(first) == digest:
                return digest
        if None not in stored.values():
            return None
        keys = blocks.keys(0)[: first_names.SAMPLES_IN_NAME]
        values = await read_in_process(node, keys, _TOLERANT.context(len(keys)), runner)
        samples = with_skips(values, node, keys, _TOLERANT)
    digest = await to_thread.run_sync(digest_for, samples)
    return digest if digest in digests else None
