"""Getting every rank's state through ``save_state``, where each reads a share of its own."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from aioloader._controls import Position
from aioloader._gathering import merged_or_else
from aioloader._loader import DataLoader


class SavedShares:
    """What Accelerate saves and loads in a loader's place.

    Accelerate writes only the main process's state. The ranks cannot send it theirs, because many
    scripts call ``save_state`` on that process alone, and it would wait for ever. So each rank
    writes a file into the checkpoint, as Accelerate does for the random generators, and
    ``load_state`` merges them.
    """

    def __init__(self, accelerator: Any, loader: DataLoader) -> None:
        self._loader, self._process = loader, accelerator.process_index
        self._number = len(accelerator._custom_objects)
        """Its place among the registered objects, which tells several loaders apart."""
        self._loading_from = ""
        accelerator.register_for_checkpointing(self)
        accelerator.register_save_state_pre_hook(self._write_own)
        accelerator.register_load_state_pre_hook(self._note_folder)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(self._for_this_rank(state))

    def _for_this_rank(self, main: dict[str, Any]) -> dict[str, Any]:
        """Return the best state that the checkpoint has, given that of the main process."""
        position = Position.of(main)
        if position.share is None:
            return main
        # On the same ranks each needs only its own file, which may be on its own machine alone.
        rank, world_size = self._loader._controls.share
        for own in self._read([rank] if world_size == position.share.world_size else []):
            if Position.of(own).is_in_step_with(position):  # An older save may have left the file.
                return own
        return merged_or_else(main, [*self._read(range(position.share.world_size)), main])

    def _read(self, ranks: Iterable[int]) -> list[dict[str, Any]]:
        paths = [self._path(self._loading_from, rank) for rank in ranks]
        return [json.loads(path.read_text()) for path in paths if path.exists()]

    def _write_own(self, models: object, weights: object, folder: str) -> None:
        state = self._loader.state_dict()
        share = Position.of(state).share
        if share is None:
            return
        # The processes that hold the parts of one model all write the same file.
        path = self._path(folder, share.rank)
        draft = path.with_suffix(f".{self._process}.new")
        draft.write_text(json.dumps(state))
        draft.replace(path)

    def _note_folder(self, models: object, folder: str) -> None:
        self._loading_from = folder

    def _path(self, folder: str, rank: int) -> Path:
        return Path(folder, f"loader_state_{self._number}_rank_{rank}.json")
