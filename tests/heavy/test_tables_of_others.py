"""Arrow and CSV files as Hugging Face datasets, pandas and Polars write them."""

import datasets
import pandas as pd
import polars as pl
import pytest

import aioloader as al

COLUMNS = {
    "id": [1, 2**60 + 1, 3],
    "zip": ["007", "12", "007"],
    "text": ['a, "b"', "two\nlines, and more than twelve bytes", "é"],
    "score": [0.1, None, 1e-7],
    "sold": [True, False, True],
}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


def polars_frame():
    return pl.DataFrame(COLUMNS).cast({"zip": pl.Categorical})


WRITERS = {
    "pandas.csv": lambda path: pd.DataFrame(COLUMNS).to_csv(path, index=False),
    "pandas.csv.gz": lambda path: pd.DataFrame(COLUMNS).to_csv(path, index=False, sep="\t"),
    "german.csv": lambda path: pd.DataFrame(COLUMNS).to_csv(
        path, index=False, sep=";", decimal=","
    ),
    "polars.csv": lambda path: polars_frame().write_csv(path),
    "polars.arrow": lambda path: polars_frame().write_ipc(path, compression="zstd"),
    "stream.arrow": lambda path: polars_frame().write_ipc_stream(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_data_frames_file_reads_back_exactly(tmp_path, name):
    WRITERS[name](tmp_path / name)
    read = al.read_csv if "csv" in name else al.read_arrow
    assert repr(list(read(tmp_path / name))) == repr(ROWS)


def test_a_saved_dataset_reads_back_without_the_results_of_its_maps(tmp_path):
    split = datasets.Dataset.from_dict(COLUMNS)
    datasets.DatasetDict(train=split, other=split).save_to_disk(
        tmp_path, num_shards={"train": 2, "other": 1}
    )
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"id": 0})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert repr(list(al.read_arrow(tmp_path / "train"))) == repr(ROWS)
    with pytest.raises(ValueError, match="several splits"):
        len(al.read_arrow(tmp_path))


def test_a_saved_datasets_features_come_as_they_are_stored(tmp_path):
    features = datasets.Features(
        grid=datasets.Array2D((2, 2), "int32"), label=datasets.ClassLabel(names=["a", "b"])
    )
    rows = {"grid": [[[1, 2], [3, 4]]] * 2, "label": ["b", "a"]}
    datasets.Dataset.from_dict(rows, features).save_to_disk(tmp_path)
    with al.DataLoader(al.read_arrow(tmp_path), 2, num_workers=1) as loader:
        [batch] = loader
    assert batch["grid"].tolist() == rows["grid"]
    assert batch["label"].tolist() == [1, 0]
