import gzip
import math
import os
from pathlib import Path

import pytest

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
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


def write(text):
    Path("a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "a.csv"


@pytest.mark.parametrize("form", SAVED)
def test_a_spreadsheets_csv_converts_like_the_clean_file(converted, form):
    columns, _ = converted(write(SAVED[form]))
    assert repr(columns) == repr(COLUMNS)


def test_rows_and_characters_may_cross_the_pieces_that_are_read(converted, monkeypatch):
    monkeypatch.setattr("aioloader._cli.converting.csv_file._READ_BYTES", 1)
    columns, _ = converted(write('a,b\r\n"é\r\n\r\n€\u2028",1\r\n'))
    assert columns == {"a": ["é\r\n\r\n€\u2028"], "b": [1]}


@pytest.mark.parametrize(
    ("delimiter", "cell", "words"),
    [
        (",", "007", "leading zero"),
        (",", "n/a", "not a plain number"),
        (",", "+4915112345678", "not a plain number"),
        (",", "12e3", "not a plain number"),
        (",", "1_000", "not a plain number"),
        (",", "9" * 19, "beyond 64-bit"),
        (",", "1,234", "--decimal"),
        ("\t", "1,5", "--decimal ','"),
        (";", "1,234", "--decimal"),
        (";", "1.234", "--decimal"),
        (";", "192.168.100.200", "--decimal"),
    ],
)
def test_a_doubtful_number_stays_text_and_is_named(converted, delimiter, cell, words):
    columns, notes = converted(write(f'a{delimiter}b\n1{delimiter}5\n2{delimiter}"{cell}"\n'))
    assert columns["b"] == ["5", cell]
    assert "line 3 of" in notes
    assert repr(cell) in notes
    assert words in notes


@pytest.mark.parametrize(("mark", "number"), [(",", 1.234), (".", 1234)])
def test_the_decimal_flag_settles_a_doubt(converted, mark, number):
    assert converted(write("a;b\n1;1,234\n"), "--decimal", mark) == ({"a": [1], "b": [number]}, "")


def test_an_empty_cell_is_nan_unless_a_float_would_round_its_column(converted):
    columns, notes = converted(write(f"a,b,c\n1,{2**53 + 1},x\n,,y\n"))
    assert math.isnan(columns["a"][1])
    assert columns["b"] == [str(2**53 + 1), ""]
    assert "1 empty cell" in notes


def test_the_unnamed_index_of_pandas_is_kept(converted):
    assert converted(write(",0,1\n7,8,9\n"))[0] == {"column_1": [7], "0": [8], "1": [9]}


def test_files_may_order_their_columns_differently(run, converted):
    Path("b.csv").write_text("b;a\n4,5;3\n")
    assert converted(write("a,b\n1,2\n"), "b.csv")[0] == {"a": [1, 3], "b": [2, 4.5]}
    assert "column 'b'" in run("convert", write("a,c\n1,2\n"), "b.csv", "other").error
    assert converted("a.csv", "b.csv", "--columns", "a")[0] == {"a": [1, 3]}


def test_flags_read_what_cannot_be_detected(converted):
    assert converted(write(CLEAN.encode("cp1252")), "--encoding", "cp1252")[0] == COLUMNS
    assert converted(write("a;b,c\n1;2,5\n"), "--delimiter", ";")[0] == {"a": [1], "b_c": [2.5]}


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (CLEAN.encode("cp1252"), 2, "--encoding"),
        ('a,b\n"1\n",2\n3\n', 4, "1 cell(s)"),
        ("a,b\n1,2,3\n", 2, "3 cell(s)"),
        ('a,b\n1,"2\n3,4\n', 2, "closing quote"),
        (f"Report\n\n{SEMICOLONS}", 1, "title"),
        (f"Report,,,\n{CLEAN}", 1, "title"),
        (f"Who,,What,\n{CLEAN}", 1, "no name"),
        (CLEAN + CLEAN, 4, "repeats the header"),
        ("a,a\n1,2\n", 1, "named 'a'"),
        ("5,6\n1,2\n", 1, "column names"),
        ("a;b,c\n1;2,5\n", None, "--delimiter"),
        ("Edge list\n1,2\n3,4\n", None, "decimal commas"),
        ("tags\n3\n1,20\n", None, "decimal commas"),
        (b"PK\3\4\0\xff", None, "workbook"),
        ("a,b\n", None, "no rows"),
        ("", None, "empty"),
    ],
)
def test_a_file_that_would_be_misread_is_refused_with_the_cause(run, text, line, words):
    error = run("convert", write(text), "out.mindrecord").error
    assert words in error
    assert line is None or f"line {line}" in error
    assert os.listdir() == ["a.csv"]


def test_one_column_may_have_decimal_commas(converted):
    path = write("p\r\n0,5\r\n1,25\r\n2\r\n")
    assert converted(path, "--delimiter", ";")[0] == {"p": [0.5, 1.25, 2.0]}
