import csv
import gzip
import io
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import aioloader as al
from aioloader._formats.csv.header import Header
from aioloader._formats.csv.rows import RowCutter

CLEAN = 'id,name,price,zip\n1,"Zoë, ""Z""",1234.5,01234\n2,Bob,-2,90210\n'
SEMICOLONS = 'id;name;price;zip\n1;"Zoë, ""Z""";1234,5;01234\n2;Bob;-2;90210\n'
COLUMNS = {
    "id": [1, 2],
    "name": ['Zoë, "Z"', "Bob"],
    "price": [1234.5, -2.0],
    "zip": ["01234", "90210"],
}
SAVED = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "semicolons": SEMICOLONS.encode(),
    "thousands": SEMICOLONS.replace("1234,5", "1.234,5").encode(),
    "spaced thousands": SEMICOLONS.replace("1234,5", "1\xa0234,5").encode(),
    "empty rows": (";;;\n\n" + SEMICOLONS.replace("\n", "\n;;;\n \n")).encode(),
    "empty columns": CLEAN.replace("\n", ",,\n").encode(),
    "sep line": f"sep=;\n{SEMICOLONS}".encode(),
    "unicode text": SEMICOLONS.replace("1234,5", "1234.5").replace(";", "\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "spaces": SEMICOLONS.replace(";", "; ").encode(),
    "title": f"Report\n{SEMICOLONS}".encode(),
    "padded title": f"Report,,,\nOf March,,,\n,,,\n{CLEAN}".encode(),
    "title with a comma": f"Sales, March\n\n{CLEAN}".encode(),
    "bars": SEMICOLONS.replace("1234,5", "1234.5").replace(";", "|").encode(),
    "rows that end with a comma": CLEAN.replace("4\n", "4,\n").replace("0\n", "0,\n").encode(),
    "end-of-file mark": f"{CLEAN}\x1a".encode(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text, name="a.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def columns_of(files, **arguments):
    rows = list(al.read_csv(files, **arguments))
    return {name: [row[name] for row in rows] for name in rows[0]}


def column_b(cells, delimiter=",", **arguments):
    lines = [f"a{delimiter}b\n", *(f'x{delimiter}"{cell}"\n' for cell in cells)]
    return columns_of(write("".join(lines)), **arguments)["b"]


@pytest.mark.parametrize("form", SAVED)
def test_a_spreadsheets_csv_reads_like_the_clean_file(form, caplog):
    assert repr(columns_of(write(SAVED[form]))) == repr(COLUMNS)
    assert ("title above it is left out" in caplog.text) == ("title" in form)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", " +2 ", "\u22123"], [1, 2, -3]),
        (["1", "", "NA", "null", "#N/A"], [1, None, None, None, None]),
        (["1", "2.5", "1e3", "-Inf", "1.234"], [1.0, 2.5, 1000.0, -math.inf, 1.234]),
        (["1,234.5", "1,234"], [1234.5, 1234.0]),
        (["TRUE", "false", "True", ""], [True, False, True, None]),
        ([str(2**63 - 1), "", str(-(2**63))], [2**63 - 1, None, -(2**63)]),
        (["1700000000000000.0", ""], [1.7e15, None]),
        ([str(2**53), "0.5"], [float(2**53), 0.5]),
    ],
)
def test_a_column_holds_numbers_or_booleans_if_all_its_cells_do(cells, values, caplog):
    assert repr(column_b(cells)) == repr(values)
    assert not caplog.text


@pytest.mark.parametrize(
    "cells",
    [
        ["5", "007"],
        ["5", "+4915112345678"],
        ["5", str(2**63)],
        ["5", "9" * 40],
        ["NA", "DE", ""],
        ["NA", ""],
        ["true", "maybe"],
        ["31.01.2024", "1.2.3"],
        ["2024-01-02", "01/02/2024"],
        [" padded ", "x"],
    ],
)
def test_codes_and_text_stay_as_they_are(cells, caplog):
    assert column_b(cells) == cells
    assert not caplog.text


@pytest.mark.parametrize(
    ("delimiter", "cells", "words"),
    [
        (",", ["5", "none yet"], "not a plain number"),
        (",", ["5", "12e3"], "not a plain number"),
        (",", ["5", "1e999"], "not a plain number"),
        (",", ["5", "0x1F"], "not a plain number"),
        (",", ["0.5", str(2**53 + 1)], "a float would round"),
        (",", ["5.0", f"{2**53 + 1}.0"], "a float would round"),
        (",", ["5", "1,234"], "two ways"),
        ("\t", ["5", "1,5"], "decimal=','"),
        (";", ["5", "1,234"], "two ways"),
        (";", ["5", "1.234"], "two ways"),
        (";", ["5", "192.168.100.200"], "decimal=','"),
    ],
)
def test_a_doubtful_number_stays_text_and_is_named(caplog, delimiter, cells, words):
    assert column_b(cells, delimiter) == cells
    assert "Column 'b' stays text: row 1 of" in caplog.text
    assert repr(cells[1]) in caplog.text
    assert words in caplog.text


@pytest.mark.parametrize(("mark", "number"), [(",", 1.234), (".", 1234)])
def test_the_decimal_mark_settles_a_doubt(mark, number):
    assert repr(column_b(["1,234"], ";", decimal=mark)) == repr([number])


def test_a_column_has_one_type_in_the_whole_set():
    write(f"a,b,c,d,e\n1,1,1,,{2**53 + 1}\n")
    write("e;d;c;b;a\n0,5;4;x;007;4,5\n", "b.CSV")
    write("a,b,c,d,e\n", "c.csv")
    write("", "d.csv")
    assert repr(columns_of(".")) == repr(
        {
            "a": [1.0, 4.5],
            "b": ["1", "007"],
            "c": ["1", "x"],
            "d": [None, 4],
            "e": [str(2**53 + 1), "0,5"],
        }
    )


def test_a_column_has_one_type_in_every_batch():
    data = al.read_csv(write("whole,gaps,floats,text\n1,1,0.5,a\n2,,,\n"))
    with al.DataLoader(data, 1, num_workers=0) as loader:
        first, second = loader
    assert first["whole"].dtype == second["whole"].dtype == np.int64
    assert (first["gaps"], second["gaps"]) == ([1], [None])
    assert np.isnan(second["floats"]).all()
    assert (first["text"], second["text"]) == (["a"], [""])


def test_files_with_other_columns_are_refused_unless_the_shared_ones_are_named():
    files = [write("a,b\n1,2\n"), write("a,B\n3,4\n", "b.csv")]
    with pytest.raises(al.DataError, match=r"b.csv has the columns \['a', 'B'\]"):
        len(al.read_csv(files))
    with pytest.raises(ValueError, match=r"no column 'b'. It has \['a', 'B'\]"):
        len(al.read_csv(files, columns=["b"]))
    assert columns_of(files, columns=["a"]) == {"a": [1, 3]}


def test_what_pandas_writes_keeps_its_index_and_its_missing_values():
    assert columns_of(write(",0,1\n7,8,9\n")) == {"column_1": [7], "0": [8], "1": [9]}
    assert columns_of(write('a\n1\n""\n\n3\n')) == {"a": [1, None, 3]}


def test_arguments_read_what_the_file_does_not_show():
    assert columns_of(write(CLEAN.encode("cp1252")), encoding="cp1252") == COLUMNS
    assert columns_of(write("a;b,c\n1;2,5\n"), delimiter=";") == {"a": [1], "b,c": [2.5]}
    assert columns_of(write("p\r\n0,5\r\n2\r\n"), delimiter=";") == {"p": [0.5, 2.0]}
    assert columns_of(write('a\tb\n"Hi\t1\nno"\t2\n'), quotes=False)["a"] == ['"Hi', 'no"']


@pytest.mark.parametrize(
    "bad", [{"encoding": "hex"}, {"delimiter": ", "}, {"decimal": ";"}, {"header": 0}]
)
def test_a_bad_argument_is_refused_at_once(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        al.read_csv("nothing.csv", **bad)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (CLEAN.encode("cp1252"), 2, "encoding="),
        ('a,b\n"1\n",2\n3\n', 4, "1 cell(s)"),
        ("a,b\n1,2,3\n", 2, "3 cell(s)"),
        ('a,b\n1,"2\n3,4\n', 2, "closing quote"),
        ('a\tb\n1\t2\n"Hi" he said\t2\n', 3, "quotes=False"),
        ("text\nhello, world\nso, long\n", 1, "title"),
        (f"Who,,What,\n{CLEAN}", 1, "no name"),
        (CLEAN + CLEAN, 4, "repeats the header"),
        ('a,"b\n1,2\n3,4\n', 1, "closing quote"),
        ("a,a\n1,2\n", 1, "named 'a'"),
        ("5,6\n1,2\n", 1, "column names"),
        ("a;b,c\n1;2,5\n", None, "delimiter="),
        ("Edge list\n1,2\n3,4\n", 1, "decimal commas"),
        ("tags\n3\n1,20\n", 3, "decimal commas"),
        ('{"a": 1, "b": 2}\n', None, "JSON"),
        (b"PK\3\4\0\xff", None, "workbook"),
        ("", None, "empty"),
    ],
)
def test_a_file_that_would_be_misread_is_refused_with_the_cause(text, line, words):
    with pytest.raises(al.DataError) as caught:
        len(al.read_csv(write(text)))
    assert words in str(caught.value)
    assert line is None or f"line {line}" in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "1,hello\n2,so long\n",
        "5.1,3.5,setosa\n4.9,NA,virginica\n",
        "NA,-1e-3,x\n2,0.5,y\n",
        "0,1\n0,2\n1,2\n",
        "0,1,2\n3,4,5\n",
        "Ann,1990,1995\nBob,1971,2004\n",
        "x,1,1\ny,2,3\n",
        "cat.jpg,cat\ndog.jpg,dog\n",
        "https://a.example/x\nhttps://b.example/y\n",
        "2024-01-02;rain\n2024-01-03;sun\n",
        "LJ001-0001|Printing\nLJ001-0002|in being\n",
        "ham\tGo on\nspam\tWin\nham\tOk\nham\tSoon\nspam\tFree\n",
        "yes,true\nno,false\n",
        "7,alone\n",
    ],
)
def test_a_file_with_no_header_keeps_its_first_row(text):
    with pytest.raises(al.DataError, match=r"line 1 of .*header=False"):
        len(al.read_csv(write(text)))
    assert len(al.read_csv("a.csv", header=False)) == text.count("\n")


@pytest.mark.parametrize("form", [form for form in SAVED if "title" not in form])
def test_a_spreadsheets_csv_with_no_header_reads_like_the_clean_file(form):
    data = SAVED[form]
    if form == "gzip":
        data = gzip.compress(CLEAN.partition("\n")[2].encode())
    else:
        encoding = "utf-16-le" if b"\0" in data else "utf-8"
        data = re.sub(r"id.*?zip,*\r?\n?", "", data.decode(encoding)).encode(encoding)
    columns = columns_of(write(data), header=False)
    assert [columns[f"column_{number}"] for number in (1, 2, 3, 4)] == list(COLUMNS.values())


@pytest.mark.parametrize(
    "text",
    [
        "country,2019,2020\nChad,15,16\n",
        "id,2019\n1,15\n",
        "0,1\n0.5,0.25\n",
        "a,b\na,x\nc,y\n",
        "word,tag\nword,noun\nrun,verb\ngo,verb\nred,adjective\n",
        "sentence1,sentence2\nHi,Bye\n",
        "user.name,top5\nann,7\n",
    ],
)
def test_names_that_resemble_data_are_still_names(text):
    assert list(columns_of(write(text))) == text.partition("\n")[0].split(",")


def test_the_user_can_vouch_for_a_header():
    assert columns_of(write("town,2019\nUlm,7\n"), header=True) == {"town": ["Ulm"], "2019": [7]}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("aioloader._formats.csv.rows._PART_BYTES", 8)
    monkeypatch.setattr("aioloader._formats.csv.node.BLOCK_BYTES", 30)


CELLS = st.text('aé ,;"\r\n\u2028', max_size=8)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8), st.booleans())
@pytest.mark.slow
def test_a_cut_never_falls_inside_a_row(small_parts, tmp_path_factory, pairs, compressed):
    rows = [{"a": a, "n": n, "b": b} for n, (a, b) in enumerate(pairs)]
    text = io.StringIO()
    writer = csv.DictWriter(text, ["a", "n", "b"])
    writer.writeheader()
    writer.writerows(rows)
    data = text.getvalue().encode()
    path = tmp_path_factory.mktemp("cut") / "a.csv"
    write(gzip.compress(data) if compressed else data, path)
    assert list(al.read_csv(path, delimiter=",")) == rows


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(['"', '"a"', '""', ',"\n",', *",\n\ra "])), st.booleans())
def test_counting_quotes_ends_rows_where_the_pattern_alone_does(pieces, spaced):
    data = "".join(pieces).encode()
    cutter = RowCutter("a.csv", Header(",", spaced, True, ["a"], 1, 0), 1)
    assert cutter._end_of_rows(data) == cutter._rows.match(data).end()


def test_a_quote_inside_a_cell_is_plain_text(small_parts):
    text = "size,n\n" + '5" disk,1\n"two\nlines",2\n' * 3
    assert columns_of(write(text))["size"] == ['5" disk', "two\nlines"] * 3


def test_the_last_cell_counts_and_the_last_line_is_named(small_parts):
    lines = "a,b\r\n" + "1,2\r\n" * 300
    assert columns_of(write(f"{lines}0.5,02"))["b"] == ["2"] * 300 + ["02"]
    with pytest.raises(al.DataError, match="line 302 of"):
        len(al.read_csv(write(f"{lines}1,2,3")))
