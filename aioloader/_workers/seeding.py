"""Seeding the random generators of a worker process, of which every worker has the same copy."""

import pickle
import random
import sys
from typing import Any

import numpy as np

from aioloader._workers.holdings import held_by

_STRIDE = 0x9E3779B97F4A7C15
"""Spreads the seeds of one batch's generators apart, also in the 32 bits that torch reads."""
_SEARCH_SPACING = 8
"""A search may take as long as a job, so each comes after this many times the jobs of the last."""


class Generators:
    """The global generators of ``random``, NumPy and torch, and those that ``holder`` holds.

    Each held one gets a stream of its own. Two that are in the same state get the same stream,
    since the script keeps them in step, as for an image and its mask.
    """

    def __init__(self, holder: object) -> None:
        self._holder = holder
        self._held: list[tuple[Any, int]] = []
        """Each held generator, with the number of its stream."""
        self._jobs = 0
        self._next_search = 1
        self.find_more()

    def find_more(self) -> None:
        """Look for generators that were made since the last look."""
        kinds = [random.Random, np.random.RandomState, np.random.BitGenerator]
        torch_generator = getattr(sys.modules.get("torch"), "Generator", None)
        if torch_generator is not None:
            kinds.append(torch_generator)
        known = {id(one) for one, _ in self._held}
        streams: dict[bytes, int] = {}  # The number of the stream for each state.
        for one in held_by(self._holder, tuple(kinds)):
            if id(one) not in known and _needs_seeding(one):
                stream = streams.setdefault(_state_of(one), len(known) + len(streams))
                self._held.append((one, stream))

    def begin_job(self, seed: int) -> None:
        """Seed them for a batch or a block, and now and then look for those made on first use.

        The job that made one is not done again, since its maps may have changed their samples.
        """
        if self._jobs == self._next_search:
            self._next_search *= _SEARCH_SPACING
            self.find_more()
        self._jobs += 1
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Seed them all from a number of up to 64 bits."""
        random.seed(seed)
        np.random.seed((seed & 0xFFFFFFFF, seed >> 32))
        torch_global = _torch_global()
        if torch_global is not None:
            torch_global.manual_seed(seed)
        for generator, stream in self._held:
            _seed(generator, (seed + (stream + 1) * _STRIDE) % 2**64)


def _torch_global() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _needs_seeding(generator: Any) -> bool:
    """Return false for the global generators, which are seeded anyway, and any that cannot be."""
    legacy = np.random.mtrand._rand
    globals_ = random._inst, legacy, legacy._bit_generator, _torch_global()
    if any(generator is one for one in globals_) or isinstance(generator, random.SystemRandom):
        return False
    # Seeding a generator on a GPU calls its driver, which a fork may not do.
    return not hasattr(generator, "device") or generator.device.type == "cpu"


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    return bytes(generator.get_state().tolist())


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.BitGenerator):
        # NumPy has no other call that also renews the sequence from which ``spawn`` draws.
        type(generator).__init__(generator, seed)
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(seed)
    elif isinstance(generator._bit_generator, np.random.MT19937):
        generator.seed((seed & 0xFFFFFFFF, seed >> 32))
    else:
        state = np.random.RandomState(type(generator._bit_generator)(seed)).get_state(legacy=False)
        generator.set_state(state)
