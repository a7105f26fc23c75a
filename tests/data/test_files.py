import bz2
import gzip
import io
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlkit.common.errors import InputError
from rlkit.data import limits
from rlkit.data.data_settings import DataSettings
from rlkit.data.prompts import load_prompts

ROWS = [
    {"prompt": "Café: 1, then 2; “sum”?", "solution": "3"},
    {"prompt": 'Say "half"\nas a fraction: ', "solution": "1/2"},
]


def table(delimiter=",", header=("prompt", "solution")):
    rows = [header, ('"Café: 1, then 2; “sum”?"', "3"), ('"Say ""half""\nas a fraction: "', "1/2")]
    return "".join(delimiter.join(row) + "\n" for row in rows)


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else rows, file)
    return file.getvalue()


def archive(member):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr(member, "<x/>")
    return file.getvalue()


CSV = table()
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
SAME = {
    "crlf": ("a.csv", CSV.replace("\n", "\r\n")),
    "cr": ("a.csv", CSV.replace("\n", "\r")),
    "no last line feed": ("a.csv", CSV[:-1]),
    "semicolons": ("a.csv", table(";")),
    "tabs": ("a.tsv", table("\t")),
    "tabs named csv": ("a.csv", table("\t")),
    "commas named tsv": ("a.tsv", CSV),
    "bars": ("a.csv", table("|")),
    "space after commas": ("a.csv", table(", ")),
    "sep line": ("a.csv", "sep=;\n" + table(";")),
    "unusual sep line": ("a.csv", "sep=~\n" + table("~")),
    "titles": ("a.csv", "My sums\nExported, in May\n\n" + CSV),
    "padded title": ("a.csv", "Question;\n;\n" + table(";")),
    "bracketed title": ("a.csv", "[Draft] sums\n" + CSV),
    "empty rows": ("a.csv", "\n" + CSV.replace("3\n", "3\n\n,\n  \n") + ",\n"),
    "empty columns": ("a.csv", CSV.replace("solution\n", "solution,,\n").replace("3\n", "3,,\n")),
    "header case and spaces": ("a.csv", table(header=(" Prompt ", "SOLUTION"))),
    "repeated header": ("a.csv", CSV.replace("3\n", "3\n\ufeffprompt,solution\n")),
    "txt": ("a.txt", table("\t")),
    "capitals": ("A.CSV", CSV),
    "no extension": ("a", LINES),
    "gzip table": ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
    "gzip lines": ("a.jsonl.GZ", gzip.compress(LINES.encode("utf-16"), mtime=0)),
    "odd path": ("my données [v2]/a*b?{c}#%20::d.csv", CSV),
    "lines as json": ("a.json", LINES),
    "lines with gaps": ("a.jsonl", "\n" + LINES.replace("\n", "\r\n\r\n")),
    "array": ("a.json", json.dumps(ROWS, indent=2)),
    "array as jsonl": ("a.jsonl", json.dumps(ROWS)),
    "indented objects": ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
    "key case": ("a.jsonl", LINES.replace('"prompt"', '"Prompt "')),
    "parquet": ("a [1].PARQUET", parquet(ROWS)),
}


@pytest.mark.parametrize("case", SAME)
def test_an_untidy_file_gives_the_rows_of_a_clean_one(load, case):
    name, content = SAME[case]
    assert list(load(content, name).train) == ROWS


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", [CSV, LINES], ids=["table", "lines"])
def test_encodings(load, text, encoding):
    prompts = load(text.encode(encoding))
    assert list(prompts.train) == ROWS


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [("Ile kosztuje pięć jabłek?", "cp1250"), ("½ café", "cp1252"), ("Kaç ağaç?", "cp1254"), ("何個?", "shift_jis")],
)
def test_a_code_page_is_named_and_never_guessed(load, refusal, write, prompt, encoding):
    content = f"prompt\na\n{prompt}\n".encode(encoding)
    message = refusal(content)
    assert "line 3: not valid UTF-8. Save the file as UTF-8" in message and "`dataset_encoding`" in message
    both = load(content, dataset_encoding=encoding, eval_dataset_name=write("prompt\nné\n", "held.csv"))
    assert (both.train["prompt"], both.heldout["prompt"]) == (["a", prompt], ["né"])

    held = write(content, "held.csv")
    assert "`eval_dataset_encoding`" in refusal("prompt\nb\n", eval_dataset_name=held, dataset_encoding=encoding)
    assert load("prompt\na\n", eval_dataset_name=held, eval_dataset_encoding=encoding).heldout["prompt"] == [prompt]


@pytest.mark.parametrize("encoding", ["polish", "base64"])
def test_an_unknown_encoding_is_named(refusal, encoding):
    assert f"`dataset_encoding: {encoding}` is no encoding" in refusal(CSV, dataset_encoding=encoding)


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [("Да", "utf-8"), ("a\u200bb\xa0c", "utf-8-sig"), ("½ + ¼ ± ¾", "utf-8"), ("+-*/<>=!?", "utf-16-be")],
)
def test_a_short_file_of_unusual_characters_keeps_them(load, prompt, encoding):
    assert load(f"prompt\tsolution\r\n{prompt}\t0\r\n".encode(encoding)).train["prompt"] == [prompt]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_one_accented_letter_late_in_a_large_file(load, encoding):
    text = "prompt\n" + f"{'How many are left? ' * 50}\n" * 1000 + "café\n"
    assert load(text.encode(encoding)).train[-1]["prompt"] == "café"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_may_open_with_another_script(load, encoding):
    assert list(load(f"1月\n{CSV}".encode(encoding)).train) == ROWS


def test_a_header_that_begins_like_a_picture_is_a_header(load):
    assert load("BMI,prompt\n22,a\n").train[0] == {"prompt": "a", "BMI": "22"}


def test_skipped_titles_are_reported(load):
    (note,) = load("Sums\n\n" + CSV).notes
    assert "took line 3 as the header" in note


def test_a_value_that_looks_like_a_header_does_not_hide_the_rows_above(refusal):
    assert "`text`, `kind`" in refusal("text,kind\nHello,greeting\nWhy?,question\nBye,greeting\n")


def test_one_column_keeps_semicolons_and_line_separators(load):
    assert load("prompt\na; b\nc\u2028d\x0ce\n").train["prompt"] == ["a; b", "c\u2028d\x0ce"]


@pytest.mark.parametrize(
    "footer",
    [
        *("Total,9", "TOTAL:,", "Grand total,=SUM(B2:B3)", "Sum,9\nAverage,4.5", "Summe,9"),
        *("Total (2 rows),9", "Total,9 points", "Total,9\nExported on 2024-03-05,"),
    ],
)
def test_closing_rows_of_totals_are_left_out_and_named(load, footer):
    content = f"prompt,solution\n2+2?,4\n2+3?,5\n{footer}\n"
    prompts = load(content)
    assert prompts.train["prompt"] == ["2+2?", "2+3?"] and "line 4: left out a row of totals" in prompts.notes[0]
    assert len(load(content.replace(",\n", ",9\n"), dataset_allow=["total_row"]).train) > 2


@pytest.mark.parametrize(
    "content",
    [
        "prompt,solution\na,1\nTotal of 4 and 5?,9\n",
        "prompt,solution\na,1\nTotal of 45,9\n",
        "prompt,solution\nchat,cat\ntotal,whole\n",
        "kind,prompt,solution\nmean,1 3,2\nsum,1 3 5,9\n",
        "prompt,solution\n1+2,plus\n1+3,sum\n",
    ],
)
def test_a_prompt_about_a_total_stays(load, content):
    assert len(load(content).train) == 2


def test_a_pandas_index_is_a_column(load):
    assert load(",prompt\n0,a\n").train[0] == {"prompt": "a", "column_1": "0"}


TYPED = ["007", "1.50", "1/2", "NA", "None", "null", "NaN", "1e3", "TRUE", "1,000", "12"]


def test_cells_stay_text(load):
    train = load("prompt;solution;id\n" + "".join(f"{text};{text};{text}\n" for text in TYPED)).train
    assert train["prompt"] == train["solution"] == train["id"] == TYPED


def test_json_numbers_keep_their_spelling_among_strings(load):
    cells = ['"007"', "1.50", "2", '"NA"', "1e3", "true", "123456789012345678901234567890"]
    train = load("".join(f'{{"prompt": "q", "solution": {cell}, "other": {cell}}}\n' for cell in cells)).train
    assert train["solution"] == [cell.strip('"') for cell in cells]
    assert repr(list(train["other"])) == repr([json.loads(cell) for cell in cells])


def test_other_json_columns_keep_their_types_and_shapes(load):
    rows = [
        {"prompt": "a", "n": 1, "x": 0.3, "ok": True, "nums": [0.3, 2.5], "info": {"a": 1}, "any": "[1]"},
        {"prompt": "b", "n": None, "x": 2.0, "ok": False, "nums": [], "info": {"b": [1, "c"]}, "any": [1]},
        {"prompt": "c", "n": 3, "x": None, "ok": None, "nums": None, "info": None, "any": None},
    ]
    assert list(load(rows).train) == rows


def test_a_key_may_be_absent_from_some_rows(load):
    train = load([{"prompt": "a"}, {"prompt": "b", "hint": "h"}, {"prompt": "c"}]).train
    assert train["hint"] == [None, "h", None]


def test_parquet_numbers_become_their_shortest_text(load):
    answers = pa.array([0.1, 18.0, float("nan"), None], pa.float32())
    prompts = load(parquet(pa.table({"prompt": list("abcd"), "solution": answers})))
    assert prompts.train["solution"] == ["0.1", "18"]


GOOD = '{"prompt": "a"}\n'
BROKEN = {
    "extra cell": ('prompt,solution\n"a\nb",1\n\nc, d,2\n', "line 5: 3 cells"),
    "extra cell after titles": ("sep=,\nTitle\nprompt,solution\nc, d,2\n", "line 4: 3 cells"),
    "spill into an unnamed column": ("prompt,solution,\nc, d,2\n", "line 2: 3 cells"),
    "missing cell": ("prompt,solution\na,1\nb\n", "line 3: 1 cell,"),
    "comma in the only column": ("prompt\na\nb, c\n", "line 3: 2 cells"),
    "open quote": ('prompt,solution\na,1\n"b,2\nc,3\n', "line 3: a quote"),
    "text after a quote": ('prompt,solution\n"a" b,1\n', "line 2: a quote"),
    "twin columns": ("prompt,prompt\na,b\n", "line 1: the header names `prompt` 2 times"),
    "twins but for case": ("Prompt,PROMPT\na,b\n", "`Prompt`, `PROMPT` could each be"),
    "no header": ("What is 1+1?,2\nWhat is 2+2?,4\n", "add a header"),
    "cut line": (GOOD + '\n{"prompt": "b"\n' + GOOD, "line 3: not valid JSON"),
    "python spelling": ("{'prompt': 'a'}\n", "line 1: not valid JSON"),
    "twin keys": (GOOD + '{"prompt": "a", "prompt": "b"}', "line 2: not valid JSON: the key `prompt` appears twice"),
    "not an object": (GOOD + '"b"\n', "line 2: expected an object"),
    "cut array": ("[\n" + GOOD, "line 3: the array is never closed"),
    "two arrays": (f"[{GOOD}]\n[{GOOD}]", "line 2: text follows the array"),
    "row in a one-line array": ('[{"prompt": "a"}, {"prompt": {}}]', "line 1, row 2"),
    "wrapped array": (json.dumps({"data": ROWS}), "rows under `data`"),
    "half an emoji": (GOOD + '{"prompt": "\\ud83d"}', "line 2: a `\\ud...` escape"),
    "mixed encodings": ("prompt\ncafé\n".encode() + "thé\n".encode("cp1252"), "line 3: not valid UTF-8"),
    "cyrillic code page": ("prompt\nСколько?\n".encode("cp1251"), "line 2: not valid UTF-8"),
    "cut utf-8": ("prompt\nДа\né".encode()[:-1], "line 3: not valid UTF-8."),
    "stray byte after a mark": (b"\xef\xbb\xbfprompt\na\n\xe9\n", "line 3: not valid UTF-8."),
    "cut utf-16": (CSV.encode("utf-16")[:-1], "not valid UTF-16"),
    "binary": (b"prompt\nab\0c\n", "line 2: binary"),
    "empty": ("", "is empty"),
    "blank": ("\ufeff \r\n", "is empty"),
    "only separators": (",,\n,,\n", "is empty"),
    "empty array": ("[]", "has no rows"),
    "only a header": ("prompt,solution\n", "header but no rows"),
    "xlsx": (archive("xl/workbook.xml"), "workbook. Save the sheet as CSV"),
    "xls": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel workbook"),
    "zip": (archive("a.csv"), "zip archive"),
    "bzip2": (bz2.compress(CSV.encode()), "only gzip"),
    "html": ("\n<!DOCTYPE html>\n<html></html>", "HTML page"),
    "fenced": (f"```json\n{GOOD}```", "Markdown code block"),
    "lfs": ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "Git LFS pointer"),
    "cut gzip": (gzip.compress(CSV.encode())[:-9], "damaged gzip"),
    "cut parquet": (parquet(ROWS)[:-9], "damaged Parquet"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_bad_file_is_named_with_its_cause(refusal, case):
    content, cause = BROKEN[case]
    message = refusal(content, "mine.dat")
    assert "mine.dat" in message
    assert cause in message


@pytest.mark.parametrize("form", ["prompt\na\n%s\n", GOOD + '\n{"prompt": "%s"}\n'], ids=["table", "lines"])
def test_row_size_limit(load, refusal, form):
    assert len(load(form % ("x" * 200_000)).train[1]["prompt"]) == 200_000
    assert "line 3: the row has over 10,000,000 characters" in refusal(form % ("x" * 10_000_001))


@pytest.mark.parametrize("depth", [32, 100_000])
def test_nesting_limit(refusal, depth):
    assert "line 1: the row is nested over 32" in refusal('{"prompt": "a", "x": ' + "[" * depth + "]" * depth + "}")


def test_column_limit(refusal):
    assert "line 1000: over 1,000 columns" in refusal([{"prompt": "a", f"k{i}": i} for i in range(1200)])
    assert "line 1: over 1,000 columns" in refusal("prompt," + ",".join(map(str, range(1000))) + "\n")


def test_rows_with_keys_of_their_own_take_linear_space(load):
    train = load([{"prompt": "a", "x": {f"k{i}": i}} for i in range(2000)]).train
    assert train[7]["x"] == {"k7": 7}
    assert train.data.nbytes < 100 * 2000


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_file_size_limit_counts_unpacked_bytes(refusal, monkeypatch, pack):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 1000)
    assert "more than 1,000 bytes" in refusal(pack(b"prompt\n" + b"a\n" * 1000))


def test_a_missing_file_suggests_its_neighbour(write):
    path = write(CSV, "train.csv").replace("train.csv", "trian.csv")
    with pytest.raises(InputError, match=r"`dataset_name`: there is no file .*Did you mean `train\.csv`"):
        load_prompts(DataSettings(dataset_name=path))


def test_verl_parquet(load):
    row = {
        "data_source": "sums",
        "prompt": [{"content": "1+1?", "role": "user"}],
        "reward_model": {"ground_truth": "02", "style": "rule"},
    }
    assert list(load(parquet([row])).train) == [{**row, "solution": "02"}]
