import math
from pathlib import Path


def test_convert_writes_what_read_csv_reads(converted):
    Path("a.csv").write_text("id;zip;price;count;sold\n1;01234;0,5;7;TRUE\n2;90210;2;;false\n")
    columns, notes = converted("a.csv")
    counts = columns.pop("count")
    assert columns == {"id": [1, 2], "zip": ["01234", "90210"], "price": [0.5, 2], "sold": [1, 0]}
    assert counts[0] == 7
    assert math.isnan(counts[1])
    assert "'count' has no value in 1 row" in notes


def test_a_doubtful_number_gets_a_note_with_the_flag_that_settles_it(converted):
    Path("a.csv").write_text("a;b\n1;1,234\n")
    columns, notes = converted("a.csv")
    assert columns["b"] == ["1,234"]
    assert "--decimal" in notes
    assert converted("a.csv", "--decimal", ",") == ({"a": [1], "b": [1.234]}, "")


def test_every_command_takes_the_flags_of_csv(run, converted):
    Path("a.csv").write_bytes('a:b\n"é:2\n'.encode("cp1252"))
    flags = "--encoding", "cp1252", "--delimiter", ":", "--no-quotes"
    assert "--encoding" in run("verify", "a.csv", "--no-quotes").out
    for command in ("index", "inspect", "verify"):
        result = run(command, "a.csv", *flags)
        assert (result.status, result.err) == (0, "")
    assert converted("a.csv", *flags)[0] == {"a": ['"é'], "b": [2]}


def test_a_file_with_no_header_is_converted_whole(run, converted):
    Path("a.csv").write_text("1,x\n2,y\n")
    assert "--no-header" in run("inspect", "a.csv").err
    assert converted("a.csv", "--no-header")[0] == {"column_1": [1, 2], "column_2": ["x", "y"]}
