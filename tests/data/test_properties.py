import csv
import gzip
import io
import json
from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlkit.common.errors import InputError

# Each example overwrites the same file, so sharing the fixtures is safe.
seeded = settings(
    derandomize=True, database=None, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck)
)

letters = st.sampled_from(list("ab 01,;\t|\"'\n\\{}[]=é€")) | st.characters(min_codepoint=32, max_codepoint=0x2100)
texts = st.text(letters, min_size=1, max_size=12).filter(str.strip)
rows = st.lists(st.fixed_dictionaries({"prompt": texts, "solution": texts, "tag": texts}), min_size=1, max_size=5)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(rows, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), encodings, st.booleans(), st.booleans())
def test_a_written_table_reads_back(load, rows, delimiter, ending, encoding, titled, zipped):
    file = io.StringIO()
    file.write(f"My rows{ending}{ending}" * titled)
    writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter, lineterminator=ending)
    writer.writeheader()
    writer.writerows(rows)
    data = file.getvalue().encode(encoding)
    assert list(load(gzip.compress(data) if zipped else data).train) == rows


@seeded
@given(rows, encodings, st.booleans(), st.booleans(), st.sampled_from([None, 2]))
def test_written_json_reads_back(load, rows, encoding, array, escaped, indent):
    items = [rows] if array else rows
    text = "\n".join(json.dumps(item, ensure_ascii=escaped, indent=indent) for item in items)
    assert list(load(text.encode(encoding)).train) == rows


@seeded
@given(st.lists(values, min_size=2, max_size=5))
def test_values_reach_rewards_unchanged(load, cells):
    prompts = load([{"prompt": str(n), "extra": cell} for n, cell in enumerate(cells)], test_split_size=1)
    rows = sorted([*prompts.train, *prompts.heldout], key=lambda row: row["prompt"])
    assert repr([row["extra"] for row in rows]) == repr(cells)


@seeded
@given(rows, st.data())
def test_a_cut_line_is_named_by_its_number(refusal, rows, data):
    lines = [json.dumps(row) for row in [rows[0], *rows]]
    broken = data.draw(st.integers(0, len(lines) - 1))
    lines[broken] = lines[broken][: data.draw(st.integers(1, len(lines[broken]) - 1))]
    assert f"data.jsonl, line {broken + 1}:" in refusal("\n".join(lines), "data.jsonl")


STARTS = [b"", b"prompt,solution\n", b'{"prompt": ', b'[{"prompt": "a"},', b"\x1f\x8b", b"\xff\xfe", b"PAR1\x15"]


@seeded
@given(st.sampled_from(STARTS), st.binary(max_size=30) | texts.map(str.encode))
def test_any_bytes_are_read_or_refused(load, start, rest):
    with suppress(InputError):
        assert all(row["prompt"] for row in load(start + rest).train)


messages = st.lists(st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": values}))


@seeded
@given(st.lists(st.dictionaries(st.sampled_from(["prompt", "answer", "reward_model"]), values | messages), max_size=3))
def test_any_rows_are_read_or_refused(load, rows):
    with suppress(InputError):
        for row in load(rows).train:
            assert isinstance(row["prompt"], str) or row["prompt"][-1]["role"] != "assistant"
