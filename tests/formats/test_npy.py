import io

import numpy as np
import pytest

import aioloader as al
from aioloader._base.errors import DataError
from tests.formats.shards import mutants, opened, rows, write

GRID = np.arange(60).reshape(10, 2, 3)


def saved(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "array",
    [
        GRID.astype("f2"),
        GRID.astype(">i4"),
        GRID.astype(">c8"),
        GRID.astype("U3"),
        GRID.astype("M8[s]"),
        GRID % 3 == 0,
        GRID[:, 0, 0].astype("u1"),
        np.arange(100_000.0).reshape(10, -1),
        np.array([(n, [n, -n]) for n in range(10)], [("id", ">i2"), ("xy", "<f4", (2,))]),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
async def test_rows_of_many_files_come_in_native_byte_order(tmp_path, array):
    for number, part in enumerate([array[:3], array[:0], array[3:]]):
        write(tmp_path / f"{number}.npy", saved(part, (number + 1, 0)))
    source, wanted, allocated = await opened(al.read_npy, tmp_path / "*"), rows(9, 0, 3, 3), []

    def allocate(shape, dtype):
        allocated.append(np.empty(shape, dtype))
        return allocated[-1]

    batch = source.gather(wanted, allocate)
    assert batch is allocated[0]
    assert batch.dtype == array.dtype.newbyteorder("=")
    assert np.array_equal(batch, array[wanted])
    assert np.array_equal(source.read_rows(wanted), array[wanted])
    for index, row in zip(wanted, batch, strict=True):
        np.testing.assert_array_equal(source.read_rows(rows(index))[0], row, strict=True)
    assert source.locate(3) == f"row 0 of {tmp_path / '2.npy'}"
    assert source.layout().block_rows.tolist() == [3, 7]


async def test_a_row_is_writable_and_described(tmp_path):
    source = await opened(al.read_npy, write(tmp_path / "a.npy", saved(GRID.astype(">f4"))))
    source.read_rows(rows(1))[0][:] = 0
    assert np.array_equal(source.read_rows(rows(1))[0], GRID[1])
    assert source.schema == {"row": "float32[2, 3]"}


async def test_a_large_file_has_several_blocks(tmp_path):
    path = write(tmp_path / "a.npy", saved(np.zeros((9000, 1000), "u1")))
    assert (await opened(al.read_npy, path)).layout().block_rows.tolist() == [4194, 4194, 612]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(np.array([{}, []], object)), "pickled Python objects"),
        (saved(np.asfortranarray(GRID)), "Fortran order"),
        (saved(np.array(1.0)), "no rows"),
        (saved(np.zeros((5, 0))), "no rows"),
        (saved(GRID)[:-1], "cut short"),
        (saved(GRID) * 2, "several arrays"),
        (saved(GRID).replace(b"(10, 2, 3), }" + b" " * 9, b"(99999999999, 2, 3), }"), "cut short"),
        (saved(GRID).replace(b"descr", b"descR"), "damaged header"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "claims"),
        (b"PK\3\4", r"\.npz archive"),
        (b"", r"not a \.npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_each_fault_has_its_own_message(tmp_path, data, message):
    with pytest.raises(DataError, match=rf"a\.npy .*{message}"):
        await opened(al.read_npy, write(tmp_path / "a.npy", data))


async def test_files_must_agree_and_have_no_columns(tmp_path):
    files = [write(tmp_path / "a.npy", saved(GRID)), write(tmp_path / "b.npy", saved(GRID[0]))]
    with pytest.raises(DataError, match=r"b\.npy has rows of int64\[3\].*int64\[2, 3\]"):
        await opened(al.read_npy, files)
    with pytest.raises(ValueError, match="no columns"):
        await opened(al.read_npy, files, ["x"])


async def test_mutated_headers_are_refused_or_read_within_the_file(tmp_path):
    data, refused = saved(GRID), 0
    for header in mutants(data[:128], 150):
        path = write(tmp_path / "a.npy", header + data[128:])
        try:
            source = await opened(al.read_npy, path)
        except DataError:
            refused += 1
        else:
            assert source.gather(np.arange(len(source)), np.empty).nbytes == GRID.nbytes
    assert refused > 75


@pytest.mark.parametrize(("version", "field"), [(1, "é"), (2, "é"), (3, "é 字 😀")])
def test_every_version_of_the_header_is_read(tmp_path, version, field):
    array = np.array([(1,), (2,)], [(field, "i4")])
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, array, (version, 0))
    assert al.read_npy(tmp_path / "a.npy")[1][field] == 2
