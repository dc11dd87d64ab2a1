"""However a dataset was saved, it holds the same cases; and a bad row is named by its line."""

import pytest

from agentpool.errors import InvalidRequest
from agentpool.evals import Case, Dataset

CASES = (
    Case("Où est-il, le colis?", "007", "first", "train", {"topic": "parcels"}),
    Case('Say "no"\nplease', "no", "case 2", "test"),
)
CSV = (
    "name,input,expected_output,split,topic\n"
    'first,"Où est-il, le colis?",007,train,parcels\n'
    ',"Say ""no""\nplease",no,test,\n'
)
SPREADSHEET = (
    "Cases for input;;;;\r\n;;;;\r\n Name ;INPUT;Expected Output;Split;Topic;\r\n"
    "first;Où est-il, le colis?;007;Train;parcels;\r\n\r\n;;;;;\r\n"
    ';"Say ""no""\r\nplease";no;TEST\r\n'
)
JSONL = (
    '{"name": "first", "input": "Où est-il, le colis?", "expected_output": "007", "split": "train",'
    ' "metadata": {"topic": "parcels"}}\r\n\r\n'
    '{"Input": "Say \\"no\\"\\nplease", "expected_output": "no", "split": "test"}'
)
YAML = """\
cases:
  - {name: first, inputs: "Où est-il, le colis?", expected_output: 007, split: train, metadata: {topic: parcels}}
  - input: |-
      Say "no"
      please
    expected_output: no
    split: test
"""


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("clean.csv", CSV, "utf-8"),
        ("SHEET.CSV", SPREADSHEET, "utf-8-sig"),
        ("windows.csv", "sep=;\r\n" + SPREADSHEET, "cp1252"),
        ("unicode.tsv", SPREADSHEET.replace(";", "\t"), "utf-16"),
        ("cases.jsonl", JSONL, "utf-8-sig"),
        ("redirected.jsonl", JSONL, "utf-16"),
        ("cases.yml", YAML.replace("\n", "\r\n"), "utf-8-sig"),
    ],
    ids=lambda value: value[:16],
)
def test_every_form_gives_the_same_cases(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert Dataset.load(tmp_path / name).cases == CASES


@pytest.mark.parametrize(
    ("name", "text", "mistakes"),
    [
        ("a.csv", 'Title\ninput,expected\n"a\nb",1\n,2\nc,3,4\n', [":5: this case has no input", ":6: this row has"]),
        ("a.csv", 'input,expected\na,1\n"b,2\nc,3\n', [":3: a quote"]),
        ("a.yml", "- input: !!int one\n- input: a\n- input: !!bool b\n", [":1: a value does not", ":3: a value"]),
        ("a.csv", "question,answer\na,1\n", [":1: no row is a header"]),
        ("a.csv", "input,Input\na,1\n", [":1: two columns are named input"]),
        ("a.csv", "input,expected_ouput\na,1\n", [":2: 'expected_ouput' is not a field"]),
        ("a.csv", "input,metadata\na,1\n", [":2: metadata must be a map"]),
        ("a.csv", "input\n", ["no cases"]),
        ("a.jsonl", '{"input": "a"}\n\n{"input":\n[1]\n', [":3: this is not JSON", ":4: a case is a map"]),
        ("a.yml", "- input: a\n- input: b\n  split: dev\n", [":2: the split must be train, test or empty"]),
        ("a.yml", "- input: a\n- input: b: c\n", [":2: this is not YAML"]),
        ("a.csv", "PK\x03\x04\x14\0\x06\0\x08\0", ["this is not text"]),
        ("a.xlsx", "", ["must end in one of .jsonl"]),
    ],
)
def test_each_bad_row_is_named_by_its_line(tmp_path, name, text, mistakes):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidRequest) as raised:
        Dataset.load(tmp_path / name)
    for line, mistake in zip(str(raised.value).splitlines(), mistakes, strict=True):
        assert line.startswith(str(tmp_path / name)) and mistake in line


def test_a_case_keeps_its_split_as_the_dataset_grows_and_is_sorted():
    def held_out(numbers):
        return {case.input for case in Dataset({"input": f"q{n}"} for n in numbers).test}

    small, large = held_out(range(100)), held_out(reversed(range(1000)))
    assert small == {text for text in large if int(text[1:]) < 100}
    assert 250 < len(large) < 350


def test_cases_with_the_same_input_stay_in_one_split():
    rows = [{"input": {"a": 1, "b": 2}, "split": "test"}, {"input": '{"b": 2, "a": 1}'}, {"input": "other"}]
    assert [case.split for case in Dataset(rows, test_share=0)] == ["test", "test", "train"]
