"""A file gives the same rows however it was saved, or a message that names the cause."""

import csv
import gzip
import io
import json
import random

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from nebula.data.columns import Columns, RowReader
from nebula.data.readers import read_table
from nebula.data.records import Cell, Place
from nebula.data.text_files import PIECE_CHARACTERS
from nebula.errors import InputError
from nebula.tasks import TASKS
from text_tasks import make_job

HEADER = ["text", "label"]
ROWS = [
    ["A fine film, truly", "good"],
    ['He said "no"; twice', "bad"],
    ["Un café très réussi", "good"],
    ["null", "bad"],
    ["NA", "good"],
]


def table(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def json_lines(rows, **options):
    return "".join(json.dumps(dict(zip(HEADER, r, strict=True)), **options) + "\n" for r in rows)


CLEAN = {
    "csv": table([HEADER, *ROWS]),
    "tsv": table([HEADER, *ROWS], "\t"),
    "jsonl": json_lines(ROWS, ensure_ascii=False),
}


@pytest.fixture
def rows_of(tmp_path):
    def read(name, content, task="classification", **keys):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        reader = RowReader(make_job("model", task, path, **keys), TASKS[task].usual_columns)
        return list(reader.rows([path]))

    return read


@pytest.fixture
def read(rows_of):
    def values(*arguments, **keys):
        rows = rows_of(*arguments, **keys)
        return [[cell.value for cell in (*row.text, row.label)] for row in rows]

    return values


SAVED_AS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "empty rows": lambda text: ("\n" + text.replace("\n", "\n\n  \n")).encode(),
    "code fence": lambda text: f"```text\n{text}```\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVED_AS)
@pytest.mark.parametrize("kind", CLEAN)
def test_any_encoding_and_line_end_gives_the_clean_rows(read, kind, saving):
    assert read(f"data.{kind}", SAVED_AS[saving](CLEAN[kind])) == ROWS


LAID_OUT = {
    "title": [["Film reviews"], [], HEADER, *ROWS],
    "title that is a column name": [["Review", ""], ["", ""], ["Opinion", "label"], *ROWS],
    "export details": [["Exported", "2024-01-02"], ["By", "Ann"], HEADER, *ROWS],
    "group names": [["Input", "Output"], HEADER, *ROWS],
    "header case and spaces": [["Text ", " LABEL"], *ROWS],
    "reversed columns": [row[::-1] for row in [HEADER, *ROWS]],
    "index column": [["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))],
    "empty last column": [[*row, ""] for row in [HEADER, *ROWS]],
    "rows of separators": [HEADER, ROWS[0], ["", ""], *ROWS[1:], ["", ""]],
    "joined files": [HEADER, *ROWS[:2], HEADER, *ROWS[2:]],
}


@pytest.mark.parametrize("layout", LAID_OUT)
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_any_layout_gives_the_clean_rows(read, layout, separator, quoting):
    for name in ("data.csv", "DATA.TSV"):
        assert read(name, table(LAID_OUT[layout], separator, quoting=quoting)) == ROWS


def test_forms_that_excel_and_typists_write(read):
    assert read("a.csv", "sep=;\n" + table([HEADER, *ROWS], ";")) == ROWS
    assert read("a.txt", CLEAN["tsv"].encode("utf-16")) == ROWS
    assert read("a.csv", 'text, label\n"a, b", good\n') == [["a, b", "good"]]


@pytest.mark.parametrize(
    "texts",
    [
        ['" opens here', "plain", 'closes here "', "last"],
        ['"never closed', "plain"],
        ['"All of it"', 'and "part" of it'],
        ['"All of it"', "plain"],
        ['"Hello," he said', '""'],
    ],
)
def test_quotes_in_an_unquoted_tsv_are_characters(read, texts):
    rows = [[text, "good"] for text in texts]
    assert read("a.tsv", "".join("\t".join(row) + "\n" for row in [HEADER, *rows])) == rows
    assert read("a.tsv", "".join("\t".join(r[::-1]) + "\n" for r in [HEADER, *rows])) == rows


@pytest.mark.parametrize("seed", range(40))
def test_random_fields_survive_a_quoting_writer(read, seed):
    draw = random.Random(seed)
    pieces = ["a", "é", " ", ",", ";", '"', "\t", "\n", "\\", "猫", "\u2028"]
    rows = [["x" + "".join(draw.choices(pieces, k=draw.randint(0, 6))), "y"] for _ in range(6)]
    for name, separator in (("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")):
        assert read(name, table([HEADER, *rows], separator)) == rows


def test_a_field_may_be_a_whole_document(read):
    rows = [["word, " * 100_000, "good"]]
    assert read("a.csv", table([HEADER, *rows])) == rows


def test_json_in_its_other_shapes(read):
    objects = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    assert read("a.jsonl", json_lines(ROWS, ensure_ascii=True)) == ROWS
    assert read("a.json", CLEAN["jsonl"]) == ROWS
    assert read("a.jsonl", json.dumps(objects, indent=2).encode("utf-8-sig")) == ROWS
    assert read("a.json", json.dumps({"data": objects}).encode("utf-16")) == ROWS


def test_nested_fields_are_columns(read):
    line = '{"translation": {"es": "hola", "en": "hello"}}'
    keys = {"text": ["translation.es"], "label": "translation.en"}
    assert read("a.jsonl", line, "seq2seq", **keys) == [["hola", "hello"]]


@pytest.mark.parametrize("compression", ["zstd", "snappy", "gzip", "none"])
def test_parquet(read, compression):
    content = io.BytesIO()
    columns = pyarrow.table(dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True)))
    pyarrow.parquet.write_table(columns, content, compression=compression, row_group_size=2)
    assert read("a.parquet", content.getvalue()) == ROWS


def workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


@pytest.mark.parametrize("layout", LAID_OUT)
def test_a_workbook_gives_the_clean_rows(read, layout):
    assert read("a.xlsx", workbook(Notes=[["Labelled by", "Ann"]], Data=LAID_OUT[layout])) == ROWS


def test_a_workbook_in_doubt_is_refused(rows_of):
    with pytest.raises(InputError, match='each of the sheets "Train", "Test" could hold'):
        rows_of("a.xlsx", workbook(Train=[HEADER, *ROWS], Test=[HEADER, *ROWS]))
    (row,) = rows_of("a.xlsx", workbook(Data=[HEADER, [], ["one_x000D_\ntwo", "#N/A"]]))
    assert row.text[0].text() == "one\ntwo"
    with pytest.raises(InputError, match=r'sheet "Data", row 3: column "label" .* failed formula'):
        row.label.text()


BROKEN = {
    "csv": ["one field", "a,b,c", '"never closed,good', '"closed" early,good'],
    "tsv": ["one field", "a\tb\tc"],
    "jsonl": ['{"text": "cut', "[1]", '{"text": "no label"}'],
}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", BROKEN)
def test_broken_rows_are_skipped_on_request_and_no_others(tmp_path, kind, seed):
    draw, lines, path = random.Random(seed), CLEAN[kind].splitlines(), tmp_path / f"a.{kind}"
    for line in draw.choices(BROKEN[kind], k=2):
        lines.insert(draw.randint(1, len(lines)), line)
    path.write_text("\n".join(lines), encoding="utf-8")
    numbers = [number for number, line in enumerate(lines, 1) if line in BROKEN[kind]]

    def reader(**keys):
        job = make_job("model", "classification", path, **keys)
        return RowReader(job, TASKS["classification"].usual_columns)

    with pytest.raises(InputError, match=r"a\.\w+:\d: .* skip_broken_rows = true"):
        list(reader().rows([path]))
    skipping = reader(skip_broken_rows=True)
    assert [[row.text[0].value, row.label.value] for row in skipping.rows([path])] == ROWS
    assert sorted(place.number for place in skipping.broken.places(path)) == numbers


def test_a_broken_row_does_not_change_what_quotes_mean(read):
    rows = [["two\nlines", "good"], *ROWS]
    assert read("a.tsv", table([HEADER, *rows], "\t") + "cut\n", skip_broken_rows=True) == rows
    rows = [['"Ducks" is a book', "good"], ['"Which way', "bad"], ["plain", "good"]]
    content = "".join("\t".join(row) + "\n" for row in [HEADER, *rows, ['"']])
    assert read("a.tsv", content, skip_broken_rows=True) == rows


def test_a_file_of_mostly_broken_rows_is_refused_all_the_same(read):
    with pytest.raises(InputError, match=r":3: .* 2 of the file's 3 rows are broken"):
        read("a.csv", "text,label\na,1\nb,c,1\nd,e,0\n", skip_broken_rows=True)


@pytest.mark.parametrize("line", ["word " * 50_000, "猫" * 200_000, "a" + "\n" * 70_000], ids=len)
def test_a_long_line_comes_in_pieces_that_add_up_to_it(tmp_path, line):
    text = f"first\n{line}\nlast"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    records = list(read_table(tmp_path / "a.txt", None, {"text"}).records)
    assert "".join(record.fields["text"] for record in records) == text
    assert max(len(record.fields["text"]) for record in records) <= PIECE_CHARACTERS
    assert {record.place.number for record in records} == {1, 2, text.count("\n") + 1}


def test_squad(read):
    answers = [{"text": "Paris", "answer_start": 3}]
    paragraph = {"context": "In Paris.", "qas": [{"question": "Where?", "answers": answers}]}
    content = json.dumps({"version": "1.1", "data": [{"paragraphs": [paragraph] * 2}]}, indent=1)
    assert read("a.json", content, "question-answering") == [["Where?", "In Paris.", answers]] * 2


def test_conll(read):
    content = "-DOCSTART- -X- O\n\nAnna NNP B-PER\nsleeps VBZ O\n\nParis NNP B-LOC\n"
    assert read("a.conll", content, "token-classification") == [
        [["Anna", "sleeps"], ["B-PER", "O"]],
        [["Paris"], ["B-LOC"]],
    ]


def test_the_lines_of_a_plain_text_add_up_to_it(rows_of):
    rows = rows_of("a.txt", "One.\r\n\r\nTwo,\tthree.\r\nFour", "causal-lm")
    assert [row.text[0].value for row in rows] == ["One.\n\n", "Two,\tthree.\n", "Four"]
    assert [row.place.number for row in rows] == [1, 3, 4]


def test_a_legacy_encoding_is_read_once_named(read):
    content = CLEAN["csv"].encode("cp1252")
    with pytest.raises(InputError, match=r'a.csv:4: byte 0xE9 is not UTF-8 .* = "cp1252"'):
        read("a.csv", content)
    assert read("a.csv", content, encoding="cp1252") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "the file is empty"),
        ("a.csv", "text,label\n", "the file has no rows"),
        ("a.csv", "text,label\nfine,good\nwell, yes,good\n", ":3: .* holds a comma needs quotes"),
        ("a.tsv", "text\tlabel\nbroken\nline\tgood\n", ":2: .* 2 tab-separated .* has 1"),
        ("a.csv", 'text,label\n"a\nb",good\n"open,good\nmore,bad\n', ':4: a field opens with "'),
        ("a.csv", "text,label,Text\na,b,c\n", ':1: two columns are named "text"'),
        ("a.csv", "text,label\na,1\nb,1\nTotal,2\n", ":4: the last row is a total"),
        ("a.csv", "great film,1\ndull film,0\n", "has a header row"),
        ("a.csv", "score,label\n4.5,good\n", 'cannot tell which columns .* "score", "label"'),
        ("a.csv", "title,summary,label\na,b,c\n", "cannot tell which columns"),
        ("a.csv", b"PK\x03\x04rest", "a spreadsheet or zip"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", gzip.compress(CLEAN["csv"].encode())[:-12], "damaged or cut short"),
        ("a.csv", CLEAN["csv"].encode("utf-16")[:-1], "damaged or cut short"),
        ("a.xlsx", "x", "not a whole .xlsx workbook"),
        ("a.xls", "x", "save it as .xlsx or CSV"),
        ("a.dat", "x", "does not tell the format"),
        ("a.jsonl", CLEAN["jsonl"] + '{"text": "cut', ":6: this is not JSON"),
        ("a.jsonl", CLEAN["jsonl"] + '"text"', ":6: a record is an object"),
        ("a.jsonl", CLEAN["jsonl"] + '{"txt": "a", "label": 1}', ':6: the record has no "text"'),
        ("a.json", '[{"text": "a", "label": 1}, {"text"', "record 2: this is not JSON"),
        ("a.json", '{"data": [{"paragraphs": [{}]}]}', 'entry 1: .* needs a "context"'),
        ("a.parquet", "text,label\n", "not a whole Parquet file"),
        ("a.conll", "Anna B-PER\nsleeps\n", ":2: the word has no tag"),
    ],
)
def test_a_faulty_file_is_refused_with_place_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("idx,sentence,label", Columns(("sentence",), "label")),
        ("index,question,sentence,label", Columns(("question", "sentence"), "label")),
        ("label,hypothesis,premise", Columns(("premise", "hypothesis"), "label")),
        ("review_id,Opinion,Sentiment", Columns(("Opinion",), "sentiment")),
    ],
)
def test_obvious_columns_are_found(rows_of, header, expected):
    (row,) = rows_of("a.csv", f"{header}\n{header.upper()}\n")
    assert Columns(tuple(cell.column for cell in row.text), row.label.column) == expected


def test_a_mistyped_column_suggests_the_nearest(read):
    with pytest.raises(InputError, match=r'job.toml: .* no column "lable"; did you mean "label"'):
        read("a.csv", CLEAN["csv"], label="lable")


def number(value):
    return Cell(Place("a.csv", 2), "score", value).number()


@pytest.mark.parametrize("text", [0.125, " .125 ", "1.25e-1", "0,125", "\uff10.125"])
def test_numbers_in_any_unambiguous_spelling(text):
    assert number(text) == 0.125


@pytest.mark.parametrize(
    "text", ["1,234", "1.234,5", "", None, "NaN", float("nan"), "inf", "1e39", "n/a", "1_0", [1]]
)
def test_other_numbers_are_refused(text):
    with pytest.raises(InputError, match=r'a.csv:2: column "score"'):
        number(text)


def test_glue_keeps_a_row_for_each_line(data_dir):
    path = data_dir / "qnli/dev.tsv"
    reader = RowReader(make_job("m", "classification", path), TASKS["classification"].usual_columns)
    lines = path.read_text(encoding="utf-8").split("\n")[1:-1]
    rows = [[cell.value for cell in (*row.text, row.label)] for row in reader.rows([path])]
    assert rows == [line.split("\t")[1:] for line in lines]
