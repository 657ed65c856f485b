"""Hard links: members with no data, which stand for an earlier member of the same archive.

``tar`` writes one for each further name of a file, as in a set that was oversampled or
deduplicated on a disk.
"""

from array import array

from aioloader._base.errors import DataError
from aioloader._formats.sequential.record_format import HOW_TO_DEREFERENCE
from aioloader._formats.tar.headers import BLOCK


class HardLinks:
    """Notes an archive's members as they pass, and finds each link's data at the end.

    Most archives have no link, so a member costs only three numbers, its name being a hash.
    """

    def __init__(self, archive: str) -> None:
        self._archive = archive
        self._members = array("q")
        self._links: list[tuple[int, int | None, bytes, bytes]] = []
        """The members before each link, its row if it is in a sample, its name and its target."""

    def add_file(self, name: bytes, header_start: int, size: int) -> None:
        self._members.extend((hash(name), header_start, BLOCK + size))

    def add_link(self, name: bytes, target: bytes, row: int | None) -> None:
        self._links.append((len(self._members), row, name, target))

    def resolved(self) -> list[tuple[int, int, int]]:
        """Return each sample's link as its row, and the start and length of the member it means."""
        wanted = {hash(target) for *_, target in self._links}
        places: dict[int, tuple[int, int]] = {}
        found, passed = [], 0
        for before, row, name, target in self._links:
            # A name may come twice, and a link means the last member that had it until then.
            for at in range(passed, before, 3):
                if self._members[at] in wanted:
                    places[self._members[at]] = self._members[at + 1], self._members[at + 2]
            passed = before
            if (place := places.get(hash(target))) is not None:
                places[hash(name)] = place
                if row is not None:
                    found.append((row, *place))
            elif row is not None:
                raise DataError(
                    f"In {self._archive}, {name.decode(errors='replace')!r} is a hard link to "
                    f"{target.decode(errors='replace')!r}, which is not an earlier file of the "
                    f"archive. {HOW_TO_DEREFERENCE}"
                )
        return found
