"""Random schemas, and random samples that fit them."""

import numpy as np

NUMERIC = ["int32", "int64", "float32", "float64"]
SHAPES = [[-1], [1], [5], [8], [2, 3], [-1, 2], [3, -1], [2, -1, 2]]
NAMES = ["Big", "_x", "a", "c10", "c2", "data", "id", "label", "order", "z9"]
TEXTS = ["", "plain", "it's; DROP TABLE INDEXES", "你好", "x" * 300]


def random_schema(rng):
    schema = {}
    for name in rng.permutation(NAMES)[: rng.integers(1, 7)].tolist():
        kind = str(rng.choice([*NUMERIC, "string", "bytes"]))
        schema[name] = {"type": kind}
        if kind in NUMERIC and rng.random() < 0.5:
            schema[name]["shape"] = SHAPES[rng.integers(len(SHAPES))]
    return schema


def random_samples(rng, schema, count, *, least=0):
    """``least`` is the fewest bytes, or places along a -1 axis, that a value has."""
    return [
        {name: _value(rng, schema[name], least) for name in sorted(schema)} for _ in range(count)
    ]


def _value(rng, field, least):
    kind = field["type"]
    if kind == "string":
        return TEXTS[rng.integers(len(TEXTS))]
    if kind == "bytes":
        return rng.bytes(int(rng.integers(least, 3000)))
    shape = [rng.integers(least, 12) if size == -1 else size for size in field.get("shape", [1])]
    if kind.startswith("float"):
        array = rng.normal(size=shape).astype(kind)
    else:
        limits = np.iinfo(kind)
        array = rng.integers(limits.min, limits.max, shape, dtype=kind)
        array >>= rng.integers(0, limits.bits, shape, dtype=kind)  # Every width occurs.
    return array if "shape" in field else array.item()
