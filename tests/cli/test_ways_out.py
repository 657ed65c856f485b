import numpy as np
import pytest

from tests.cli.sets import write_jsonl, write_mindrecord
from tests.support.server import Server

ADVICE = {
    "inspect secret": "set AIOLOADER_KEY for the aioloader command.\n",
    "convert a.jsonl secret": "--overwrite",
    "inspect {url}a.jsonl": "Run `aioloader index` on them once",
    "convert wide.npy out": "leave a column out",
}


@pytest.mark.parametrize(("arguments", "advice"), ADVICE.items())
def test_an_error_gives_a_way_out_that_the_command_has(run, tmp_path, arguments, advice):
    write_mindrecord("secret", key=b"0123456789abcdef")
    write_jsonl("a.jsonl", [{"a": 1}])
    if "wide" in arguments:
        np.save("wide.npy", np.zeros((1, 4 << 20)))
    with Server(tmp_path) as server:
        assert advice in run(*arguments.format(url=server.url("")).split()).err
