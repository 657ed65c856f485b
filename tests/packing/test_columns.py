"""What ``pack`` does with padding, each kind of labels, and the columns that it cannot keep."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import aioloader as al
from tests.packing.kit import indexed, job, tokens_of
from tests.promises.kit import local, told

PAD = 99


@pytest.fixture(params=["private cache", "own cache"])
def pack(request):
    """Pack samples that are stored for ``pack`` alone, or whole by ``cache``."""
    if request.param == "own cache":
        return lambda samples, *args, **options: indexed(samples).cache().pack(*args, **options)
    return lambda samples, *args, **options: indexed(samples).pack(*args, **options)


def columns_of(data, **options):
    """Return each column of all the rows, end to end and without their padding."""
    with local(data, 1000, **options) as loader:
        [batch] = loader
    batch.pop("use_cache", None)
    return {name: column[batch["segment_ids"] > 0].tolist() for name, column in batch.items()}


def padded(ids, left, right, kind=list):
    mask = [0] * left + [1] * len(ids) + [0] * right
    ids = [PAD] * left + ids + [PAD] * right
    return {"input_ids": ids, "labels": ids, "attention_mask": kind(mask)}


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("columns", [None, ["input_ids", "labels"]])
def test_padded_samples_give_the_rows_of_unpadded_ones(pack, split, columns):
    documents = tokens_of([3, 7, 0, 1, 8, 5] * 3)
    kinds = [list, lambda mask: np.array(mask, bool), lambda mask: np.array(mask, "f4")]
    samples = [padded(ids, n % 3, 9 * (n % 4), kinds[n % 5 % 3]) for n, ids in enumerate(documents)]
    plain = indexed([{"input_ids": ids, "labels": ids} for ids in documents]).pack(8, split=split)
    data = pack(samples, 8, split=split, columns=columns)
    assert columns_of(data) == columns_of(plain)
    first, state = job(data, 2, steps=2)
    assert first + job(data, 2, state=state)[0] == job(plain, 2)[0]


def test_a_hidden_token_inside_a_sample_is_left_out_too(pack):
    data = pack([{"input_ids": [1, PAD, 2, 3], "attention_mask": [1, 0, 1, 1]}], 2)
    assert columns_of(data)["input_ids"] == [1, 2, 3]


def test_a_mask_that_hides_nothing_may_have_any_length(pack):
    data = pack([{"input_ids": [1, 2, 3], "attention_mask": [1, 1]}], 4)
    assert columns_of(data)["input_ids"] == [1, 2, 3]


@pytest.mark.parametrize("mask", [[1, 0], [0.0, 0.0, -np.inf]])
def test_a_mask_that_does_not_say_which_tokens_it_hides_is_refused(pack, mask):
    data = pack([{"input_ids": [4]}, {"input_ids": [1, 2, PAD], "attention_mask": mask}], 4)
    with pytest.raises(ValueError, match="a 0 or a 1 for each of the sample's 3 tokens"):
        columns_of(data)
    assert columns_of(data, on_error="skip")["input_ids"] == [4]


# Runs of one token make a shifted label equal its own token, as in the indentation of code.
TEXTS = st.lists(
    st.lists(st.sampled_from([5, 5, 5, 6]), max_size=30).map(lambda ids: [7, *ids, 8]),
    min_size=1,
    max_size=5,
)


@settings(max_examples=25)
@given(TEXTS, st.integers(1, 20))
@pytest.mark.slow
def test_only_labels_that_copy_the_tokens_lose_a_pieces_first_target(texts, length):
    def packed(samples):
        return columns_of(indexed(samples).pack(length))

    shifted = packed([{"input_ids": ids[:-1], "labels": ids[1:]} for ids in texts])
    assert shifted["labels"] == [token for ids in texts for token in ids[1:]]
    copied = packed([{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in texts])
    pairs = zip(copied["input_ids"], copied["position_ids"], strict=True)
    assert copied["labels"] == [token if position else -100 for token, position in pairs]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ({"input_ids": [1, 20, 30, 40], "labels": [1, 0, 2, 0]}, [1, 0, 2, 0]),
        ({"input_ids": [9, 6, 9, 8], "labels": [5, -100, 7, -100]}, [5, -100, 7, -100]),
        ({"frames": np.ones((4, 2)), "labels": [1, 1, 0, 1]}, [1, 1, 0, 1]),
        ({"tokens": [1, 2, 3, 4], "labels": [2, 3, 4, 5]}, [2, 3, 4, 5]),
        ({"tokens": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}, [-100, 2, -100, 4]),
        ({"input_ids": [1, 2, 0, 4, 5], "labels": [1, 2, 3, 4, 5]}, [-100, 2, -100, 4, -100]),
        ({"input_ids": [1, 2, 3], "labels": [1, 2, 0]}, [1, 2, 0]),
        ({"input_ids": np.eye(2), "labels": np.eye(2)}, [[-100, -100], [0, 1]]),
    ],
    ids=["tags", "masked", "frames", "shifted", "copy", "noisy copy", "like tags", "codebooks"],
)
def test_labels_are_judged_by_their_whole_document(sample, expected):
    assert columns_of(indexed([sample]).pack(2))["labels"] == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("labels", 1),
        ("label", "positive"),
        ("fine_label", np.int64(3)),
        ("target", 0.5),
        ("intent", 3),
        ("isSpam", np.uint8(1)),
        ("image", "cats/1.jpg"),
        ("pixel_values", [[[0.5]]]),
        ("jpg", b"pixels"),
        ("photos", [{"bytes": b"pixels", "path": None}]),
    ],
)
def test_a_class_label_or_an_image_is_dropped_only_on_request(pack, name, value):
    samples = [{"input_ids": [1], name: None}, {"input_ids": [2], name: value}]
    for on_error in ("raise", "skip"):
        with pytest.raises(
            ValueError, match=rf"would drop the column '{name}'.*columns="
        ) as raised:
            columns_of(pack(samples, 4), on_error=on_error)
        assert "sample 1" in told(raised.value)
    assert columns_of(pack(samples, 4, columns=["input_ids"]))["input_ids"] == [1, 2]


def test_a_decoded_image_is_refused_under_any_name():
    with pytest.raises(ValueError, match="would drop the column 'page'"):
        columns_of(indexed([{"input_ids": [1], "page": Image.new("L", (2, 2))}]).pack(4))


def test_a_documents_text_and_metadata_are_dropped(pack):
    sample = {"input_ids": [1], "text": "a", "txt": b"a", "id": 7, "language_score": 0.9}
    sample |= {"category": "open_qa", "has_image": False, "messages": [{"role": "user"}]}
    sample |= {"token_count": 1, "int_score": 3, "docId": 2, "n_words": 1, "created": 1368696381}
    assert list(columns_of(pack([sample], 4))) == ["input_ids", "position_ids", "segment_ids"]


def test_beside_labels_for_each_token_an_unknown_integer_is_metadata(pack):
    sample = {"input_ids": [1, 2], "labels": [1, 2], "stars": 4}
    assert columns_of(pack([sample], 4))["labels"] == [-100, 2]


def test_a_prompt_that_is_masked_with_the_fill_value_does_not_hide_a_copy():
    sample = {"input_ids": [1, 2, 3, 4, 5, 6], "labels": [0, 0, 0, 0, 5, 6]}
    assert columns_of(indexed([sample]).pack(5, pad={"labels": 0}))["labels"] == [0, 0, 0, 0, 5, 0]


@pytest.mark.parametrize("options", [{}, {"weigh": "tokens"}])
def test_a_mix_is_packed_only_if_its_weights_are_meant_to_count_samples(options):
    data = al.mix(
        {"long": indexed([[1] * 6] * 2000), "short": indexed([[2] * 2] * 2000)},
        {"long": 1, "short": 1},
    )
    with pytest.raises(ValueError, match=r'pack each source.*weigh="samples"'):
        data.pack(8, **options)
    with local(data.pack(8, weigh="samples"), 10) as loader:
        assert (next(iter(loader))["input_ids"] == 2).mean() == 0.25
