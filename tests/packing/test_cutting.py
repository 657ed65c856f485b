import numpy as np

import aioloader as al
from tests.packing.kit import indexed


def test_rows_are_cut_alike_from_blocks_that_store_their_tokens_in_different_types():
    """A block has 256 samples here, and stores each column in the narrowest type that holds it."""
    firsts = [1, 300, -40_000, 70_000, 1 << 40]
    samples = []
    for number in range(256 * len(firsts)):
        ids = firsts[number // 256] + np.arange(number % 7)
        ids = ids.astype(np.int32) if number % 2 and number < 1024 else ids
        wide = np.stack([np.full(len(ids), number), np.arange(len(ids))], axis=1).astype("f4")
        samples.append({"input_ids": ids, "origin": wide})

    rows = indexed(samples).cache().pack(50)
    with al.DataLoader(rows, 4, shuffle=True, num_workers=1) as loader:
        batches = list(loader)
    real = np.concatenate([batch["segment_ids"] for batch in batches]) > 0
    ids = np.concatenate([batch["input_ids"] for batch in batches])[real]
    origins = np.concatenate([batch["origin"] for batch in batches])[real].astype(int).tolist()

    assert len({number // 256 for number, _ in origins[:200]}) == len(firsts)
    assert ids.tolist() == [firsts[number // 256] + at for number, at in origins]
    assert sorted(origins) == [[n, at] for n in range(len(samples)) for at in range(n % 7)]
