import base64
import copy
import dataclasses
import functools
import io
import json
import pickle
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import aioloader as al

HOSTILE = '</td><script>alert("&amp;")</script>'


def jsonl(path, samples):
    path.write_text("".join(f"{json.dumps(sample)}\n" for sample in samples))
    return al.read_jsonl(path)


def encoded(format):
    Image.new("RGB", (400, 200), "red").save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


class Page(HTMLParser):
    def __init__(self, dataset):
        super().__init__()
        self.tags, self.texts, self.source = set(), [], dataset._repr_html_()
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)

    def pictures(self):
        found = re.findall(r'src="data:image/jpeg;base64,(.*?)"', self.source)
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(one)))) for one in found]


def test_repr_shows_the_steps_and_touches_nothing():
    class Untouchable:
        __len__ = __getitem__ = __repr__ = None

    files = al.read_parquet("missing/*", columns=["a"]).filter(bool).map(functools.partial(max, 1))
    data = files[2:].random_map(lambda sample, rng: sample) + al.Subset(Untouchable(), [0, 1])
    assert repr(data) == (
        "<Dataset, not open: ConcatDataset([read_parquet('missing/*', columns=['a'])"
        ".filter(bool).map(max)[2:].random_map(<lambda>), Subset(<Untouchable>, <2 keys>)])>"
    )
    assert data._repr_html_() is None
    assert repr(al.ConcatDataset([Untouchable()] * 500)).endswith("<Untouchable>, <496 more>])>")
    arrays = al.ArrayDataset(np.zeros((3, 2), "f4"))
    assert repr(arrays[::-2]) == "<Dataset of 2 samples: ArrayDataset(float32[3, 2])[::-2]>"
    assert repr(al.read_tar(["a", "b"], stream=True).filter(bool).map(str)) == (
        "<IterableDataset: read_tar(['a', 'b'], stream=True).filter(bool).map(str)>"
    )


def test_repr_shows_caches_packs_and_mixes(tmp_path):
    texts = al.read_jsonl("missing.jsonl").map_many(list)
    steps = "read_jsonl('missing.jsonl').map_many(list)"
    assert repr(texts.cache()) == f"<Dataset, not open: {steps}.cache()>"
    web = texts.cache(tmp_path / "c", key="v1").pack(8, columns=["a"], split=False).map(dict)
    assert repr(al.mix({"web": web, "code": texts.pack(8)}, {"web": 0.75, "code": 1})) == (
        f"<IterableDataset: mix({{'code': {steps}.pack(8), 'web': {steps}.cache('{tmp_path}/c', "
        "key='v1').pack(8, columns=['a'], split=False).map(dict)}, {'code': 1, 'web': 0.75})>"
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "url",
    ["http://me:SECRET@127.0.0.1/a?key=SECRET", "http://me:SECRET/@127.0.0.1/a", "s3://a:SECRET@b"],
)
def test_repr_shows_no_secret(url):
    data = al.read_mindrecord(
        url, key="SECRET" * 4, storage_options={"secret_access_key": "SECRET"}
    )
    assert "SECRET" not in repr(data)


@pytest.mark.parametrize(
    "span", [np.s_[:], np.s_[2:5], np.s_[-3:], np.s_[::-3], np.s_[5:2], np.s_[4:99]], ids=str
)
def test_a_slice_is_the_subset_that_a_list_would_give(tmp_path, span):
    data, expected = jsonl(tmp_path / "a", [{"a": n} for n in range(8)]), list(range(8))[span]
    part = copy.copy(pickle.loads(pickle.dumps(data[span])))
    assert type(part) is al.Subset
    assert part.indices.tolist() == [sample["a"] for sample in part] == expected


def test_a_slice_loads_in_the_workers(tmp_path):
    data = jsonl(tmp_path / "a", [{"a": n} for n in range(8)])
    with al.DataLoader(data[1:][::2], 4, sampler=[3, 0], num_workers=1) as loader:
        assert [batch["a"].tolist() for batch in loader] == [[7, 1]]
    with pytest.raises(ValueError, match="step"):
        data[::0]


def test_a_schema_lasts_until_a_map(tmp_path):
    data, other = jsonl(tmp_path / "a", [{"a": 1}]), jsonl(tmp_path / "b", [{"b": 1}])
    assert list(data.schema) == ["a"]
    assert (data[:1] + data.filter(bool)).schema == data.schema
    assert not hasattr(data.map(str), "schema")
    assert not hasattr(data + other, "schema")
    data.schema = "mine"
    assert data.schema == "mine"


def test_a_users_subclass_gains_none_of_it():
    class Mixin:
        schema = "the mixin's"

        def __repr__(self):
            return "the mixin's"

    class Mixed(al.Dataset, Mixin):
        pass

    @dataclasses.dataclass
    class Fields(al.Dataset):
        schema: str
        required: int

    class Plain(al.ArrayDataset):
        pass

    class Forwarding(al.Dataset):
        def __getattr__(self, name):
            return name

    plain = Plain([1, 2])
    assert Mixed().schema == repr(Mixed()) == "the mixin's"
    assert Fields("schema", 1).schema == Forwarding().schema == "schema"
    assert repr(plain) == object.__repr__(plain)
    assert not hasattr(plain, "schema")
    assert not hasattr(plain, "_repr_html_")


def test_the_datas_text_stays_text_and_long_values_are_cut(tmp_path):
    sample = {HOSTILE: HOSTILE, "nested": [{"a": "<b>"}], "long": "x" * 9999, "ids": [7] * 9999}
    data = jsonl(tmp_path / "<b>", [sample, {"odd": "\x1b\u202e"}, *[sample] * 9])
    len(data)
    page = Page(data)
    assert page.tags == {"div", "p", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.texts.count(HOSTILE) == 1 + 4
    assert r"\x1b\u202e" in page.texts
    assert "[7, 7, 7, 7, 7, 7, …] (9,999 items)" in page.texts
    assert len(page.source) < 6000


@pytest.mark.falls_back("cannot be drawn")
def test_images_become_thumbnails_and_other_values_do_not():
    red = np.zeros((200, 400, 3), np.uint8) + np.uint8([255, 0, 0])
    images = [encoded("JPEG"), {"bytes": encoded("PNG")}, red, red.transpose(2, 0, 1) / 9 - 1]
    others = [encoded("PNG")[:60], bytes(999), np.ones((20, 20)), np.arange(99), np.ones(2) / 3]
    page = Page(al.Subset([(*images, Image.fromarray(red), *others)], [0]))
    pictures = page.pictures()
    assert len(pictures) == 5
    assert np.allclose(pictures, red[:48, :96], atol=3)
    assert "int64[99] 0, 1, 2, 3, 4, 5, …" in page.texts
    assert "float64[2] 0.3333, 0.3333" in page.texts


def test_transparent_and_16_bit_images_keep_their_contrast():
    clear, deep = np.zeros((32, 32, 4), np.uint8), np.full((32, 32), 60_000, np.uint16)
    clear[:16, :, 3], deep[:16] = 255, 1000
    pictures = Page(al.Subset([(clear, Image.fromarray(deep))], [0])).pictures()
    assert np.allclose(np.array(pictures)[:, [0, -1], 0, 0], [[0, 255]] * 2, atol=3)


def test_a_sample_that_fails_shows_its_error_in_its_place():
    texts = Page(al.Subset(["1", "<b>", "3"], range(3)).map(int)).texts
    assert texts[1:4] == ["sample", "0", "1"]
    assert re.fullmatch("ValueError.*<b>.*", texts[5])
    assert texts[6:] == ["2", "3"]
