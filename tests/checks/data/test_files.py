import gzip
import json
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

from trainguard.checks.data.readers.files import lines
from trainguard.checks.data.readers.files.loaded import inspect_loaded
from trainguard.checks.data.readers.files.loading import diagnosing, local_files
from trainguard.compat.datasets_ import no_download_count
from trainguard.core.settings import resolve
from trainguard.engine.bad_input import BadInput, Reported
from trainguard.engine.reporter import Reporter

RULES = ("data-file-unreadable", "data-file-misread", "column-missing")
TEXTS = ["Tea is at four.", "The café is shut.", "Bring a coat."]
CSV = "text,topic\n" + "".join(f"{text},news\n" for text in TEXTS)
ROWS = [{"text": text} for text in TEXTS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
MISREAD_START = "The data is not read as intended"
WANTED = [("text",), ("messages",), ("prompt", "completion")]


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def load(names, **options):
    """The loader alone, as the unguarded run calls it."""
    first = Path(names if isinstance(names, str) else names[0])
    with no_download_count():
        return datasets.load_dataset(lines.format_of(first), data_files=names, cache_dir="cache", **options)["train"]


def check(names, *, or_first=False, reporter=None, **options):
    reporter = reporter or Reporter()
    files = local_files(None, names)
    try:
        with diagnosing(reporter, files):
            rows = load(names, **options)
        inspect_loaded(reporter, rows, files, "train", WANTED, or_first=or_first)
    except Reported:
        assert reporter.report.verdict == "fail"
    assert reporter.report.skipped == []
    assert reporter.report.findings or set(RULES) <= set(reporter.report.checked)
    return reporter.report.findings


def cases(table, quick=None):
    marked = [pytest.param(name, marks=pytest.mark.quick) if name == quick else name for name in table]
    return pytest.mark.parametrize("name", marked)


ORDINARY = {
    "clean.csv": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "blank-lines.csv": "\n" + CSV.replace("\n", "\n\n") + "  \n",
    "unused-gaps.csv": CSV.replace("news", "N/A"),
    "quoted.csv": CSV.replace("news", '"a;b, ""c""\nd"'),
    "clean.jsonl": JSONL,
    "bom-blank.jsonl": "\ufeff" + JSONL + "\n",
    "inner-key.jsonl": JSONL.replace("}", ', "counts": {"text": 3}}'),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "clean.txt": "\n".join(TEXTS),
}


@cases(ORDINARY, quick="clean.jsonl")
def test_ordinary_files_pass_with_the_same_rows(name):
    assert list(load(write(name, ORDINARY[name]))["text"]) == TEXTS
    assert check(name) == []


UNREADABLE = {
    "western.csv": (CSV.encode("cp1252"), 3, "not UTF-8 at line 3"),
    "western-cr.csv": (CSV.replace("\n", "\r").encode("cp1252"), 3, "not UTF-8 at line 3"),
    "western.txt": ("\n".join(TEXTS).encode("cp1252"), 2, "caf\\xe9"),
    "cyrillic.txt": ("Привет, мир".encode("cp1251"), 1, "Save the file as UTF-8"),
    "joined.txt": ("café\n".encode() + "café\n".encode("cp1252"), 2, "not UTF-8 at line 2"),
    "cut.txt": ("Tea\ncafé".encode()[:-1], 2, "cut off"),
    "wide.jsonl": (JSONL.encode("utf-16"), 1, "Save the file as UTF-8"),
    "wider.csv": (CSV.encode("utf-32"), 1, "Save the file as UTF-8"),
    "comma.csv": (CSV.replace("Bring", "Well, bring"), 4, "3 fields"),
    "open-quote.csv": (CSV.replace("The", '"The'), 3, "never closed"),
    "cut.csv": (CSV + '"And a h', 5, "cut off"),
    "both.csv": (CSV.replace("Tea", '"Tea"').replace("Bring", "Well, bring"), 4, "3 fields"),
    "fence.jsonl": (f"```json\n{JSONL}```\n", 1, "Markdown fence"),
    "deep.jsonl": (JSONL + '{"text": ' + "[" * 2000 + "\n", 4, "nested too deeply"),
    "notes.csv": ("Export\nby Ann\n" + CSV, 1, "the header is line 3"),
    "quote.jsonl": (JSONL.replace("a coat", 'a "coat"'), 3, "unescaped quote"),
    "python.jsonl": ("".join(f"{row}\n" for row in ROWS), 1, "Python, not JSON"),
    "cut.jsonl": (JSONL[:-6], 3, "cut off"),
    "commas.jsonl": (JSONL.replace("}", "},"), 1, "comma after the row"),
    "break.jsonl": (JSONL.replace("is shut", "is\nshut"), 2, "ends inside a string"),
    "backslash.jsonl": (JSONL.replace("coat", "C:\\coat"), 3, "lone backslash"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", 1, "git lfs pull"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-9], 9, "cut off"),
    "quote.json": (json.dumps(ROWS, indent=1).replace("Tea", '"Tea"'), 3, "unescaped quote"),
}


@cases(UNREADABLE, quick="quote.jsonl")
def test_unreadable(name):
    content, line, words = UNREADABLE[name]
    with pytest.raises((datasets.exceptions.DatasetsError, ValueError)):
        load(write(name, content))
    [finding] = check(name)
    assert (finding.rule, finding.location) == ("data-file-unreadable", f"{name}:{line}")
    assert words in finding.message + finding.fix


MISREAD = {
    "semicolons.csv": (CSV.replace(",", ";"), 1, "the separator is ';'"),
    "tabs.csv": (CSV.replace(",", "\t"), 1, "the separator is a tab"),
    "hint.csv": ("sep=;\n" + CSV.replace(",", ";"), 1, "'sep='"),
    "title.csv": ("March export,\n" + CSV, 1, "the header is line 2"),
    "title-only.csv": ("March export\ntext\n" + "\n".join(TEXTS), 1, "the header is line 2"),
    "headless.csv": (CSV.partition("\n")[2], 1, "no header"),
    "empty-rows.csv": (CSV + ",\n,\n", 5, "lines 5 and 6 are empty"),
    "missing.csv": (CSV + '"N/A",news\n', 5, "'N/A' in 'text'"),
    "shifted.csv": (CSV.replace("Tea", "Well, tea"), 2, "3 fields"),
    "stray.csv": (CSV.replace("The", '"The').replace("a coat", 'a "coat"'), 3, "joins lines 3 to 4"),
    "nul.csv": (CSV.replace("a coat", "a\0coat"), 4, "NUL"),
    "no-mark.txt": ("Tea is at four.\n".encode("utf-16-le"), 1, "not UTF-8"),
    "key.jsonl": (JSONL + '{"Text": "Hi"}\n', 4, "spells the key 'Text'"),
    "null.jsonl": (JSONL + '\n{"text": null}\n', 5, "null in 'text'"),
    "null.json": (json.dumps([*ROWS, {"text": None}], indent=1), 11, "null in 'text'"),
    "wrapped.json": (json.dumps({"data": ROWS}), 1, "inside the key 'data'"),
    "columns.json": (json.dumps({"text": TEXTS}), 1, "holds a list"),
    "twice.jsonl": (json.dumps({"messages": json.dumps(CHAT)}), 1, "JSON-encoded twice"),
}
DOUBTFUL = {
    "cut.csv": (CSV + "And a h", 5, "cut off"),
    "joined.csv": (CSV + CSV, 5, "repeats the header"),
    "quotes.csv": (CSV + '"Hush" she said,news\n', 5, "not doubled"),
    "mark.txt": ("\ufeff" + "\n".join(TEXTS), 1, "byte-order mark"),
}


@pytest.mark.parametrize("or_first", [False, True])
@cases(MISREAD | DOUBTFUL, quick="key.jsonl")
def test_misread(name, or_first):
    content, line, words = (MISREAD | DOUBTFUL)[name]
    assert [row.get("text") for row in load(write(name, content))] != TEXTS
    [finding] = check(name, or_first=or_first)
    assert (finding.rule, finding.location) == ("data-file-misread", f"{name}:{line}")
    assert finding.severity == ("error" if name in MISREAD else "warning")
    assert words in finding.message


@pytest.mark.parametrize("name", ["semicolons.csv", "missing.csv", "key.jsonl", "twice.jsonl"])
def test_a_stream_is_explained_too(name):
    content, line, words = MISREAD[name]
    [finding] = check(write(name, content), streaming=True)
    assert finding.location == f"{name}:{line}"
    assert words in finding.message


@pytest.mark.parametrize("options", [{}, {"chunksize": 40}], ids=["first chunk", "later chunk"])
def test_a_number_among_strings(options):
    [finding] = check(write("a.jsonl", JSONL + '{"text": 42}\n'), **options)
    assert finding.location == "a.jsonl:4"
    assert "holds a number" in finding.message


def test_the_command_in_the_fix_works():
    [finding] = check(write("b.csv", CSV.replace(",", ";")))
    eval(finding.fix.partition(": ")[2], {"pandas": pytest.importorskip("pandas"), "NEW": "new.csv"})
    assert list(load("new.csv")["text"]) == TEXTS


@pytest.mark.parametrize(
    ("first", "second", "location"),
    [
        (("a.csv", CSV), ("b.csv", CSV.replace("topic", "theme")), "b.csv:1"),
        (("a.csv", CSV.replace("news", "1")), ("b.csv", CSV), "b.csv:2"),
        (("a.jsonl", JSONL), ("b.jsonl", JSONL + '{"text": "a", "id": 1}'), "b.jsonl:4"),
    ],
)
def test_files_that_do_not_share_a_schema(first, second, location):
    [finding] = check([write(*first), write(*second)])
    assert (finding.rule, finding.location) == ("data-file-unreadable", location)


@pytest.mark.parametrize(
    ("names", "merged"),
    [
        (["train.csv", "test.csv"], True),
        (["train/0.csv", "dev/0.csv"], True),
        (["train-0.csv", "train-1.csv"], False),
        (["train.csv", "latest.csv"], False),
        (["unit_test_train.csv", "unit_test_more.csv"], False),
    ],
)
def test_training_and_test_files_merged(names, merged):
    findings = check([write(name, CSV) for name in names])
    assert [(finding.location, "merged" in finding.message) for finding in findings] == [(names[1], True)] * merged


@pytest.mark.parametrize(
    ("header", "or_first", "fix"),
    [
        pytest.param("Topic,Text", True, "Rename 'Text' to 'text'", marks=pytest.mark.quick),
        ("topic, text", False, "Rename ' text' to 'text'"),
        ("topic,body", True, "has 'text'"),
        ("prompt,completions", False, "Rename 'completions' to 'completion'"),
    ],
)
def test_column_missing(header, or_first, fix):
    [finding] = check(write("a.csv", f"{header}\nnews,Tea is at four.\n"), or_first=or_first)
    assert (finding.rule, finding.location) == ("column-missing", "a.csv:1")
    assert repr(header.partition(",")[0]) in finding.message
    assert fix in finding.fix


@pytest.mark.parametrize("header", ["Text,Topic", "sentence,topic", "body,Sr. No.", "How did you like it?,id"])
def test_text_in_the_first_column_serves_a_script_that_falls_back(header):
    assert check(write("a.csv", CSV.replace("text,topic", header)), or_first=True) == []


def test_chats_whose_turns_differ_in_their_keys_pass():
    rows = [{"messages": CHAT}, {"messages": [*CHAT, {"role": "assistant", "tool_calls": [{"name": "f"}]}]}]
    assert check(write("a.jsonl", "\n".join(map(json.dumps, rows)))) == []


def test_data_without_files_is_judged_by_the_rows_that_it_has():
    rows, reporter = datasets.Dataset.from_dict({"text": ["a", "b", None]}), Reporter()
    inspect_loaded(reporter, rows.select([1, 0]), {}, "train", WANTED)
    inspect_loaded(reporter, rows, {}, "train", WANTED, nullable=["text"])
    assert reporter.report.findings == []
    with pytest.raises(Reported):
        inspect_loaded(reporter, rows, {}, "test", WANTED)
    assert [(f.split, f.message) for f in reporter.report.findings] == [
        ("eval", f"{MISREAD_START}: row 2 has None in 'text'")
    ]


def test_an_ignored_rule_still_says_why_nothing_was_checked():
    with pytest.raises(BadInput, match="cut off"):
        check(write("a.jsonl", JSONL[:-6]), reporter=Reporter(resolve(ignore=["data-file-unreadable"])))


def test_a_wrong_call_is_not_blamed_on_the_file():
    reporter, files = Reporter(), local_files(None, write("a.csv", CSV))
    with pytest.raises(ValueError, match="Unknown split"), diagnosing(reporter, files):
        load("a.csv", split="test")
    assert reporter.report.findings == []


def test_local_files():
    for name in ("set/train.csv", "set/test.csv"):
        write(name, CSV)
    assert local_files("set", None) == {"train": [Path("set/train.csv")], "test": [Path("set/test.csv")]}
    assert local_files("csv", {"dev": "set/te*.csv"}) == {"dev": [Path("set/test.csv")]}
    assert local_files("owner/name", "set/train.csv") == local_files("csv", "absent.csv") == {}


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_the_limit_is_on_the_line_and_not_on_the_file(name, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 100_000)
    pack = gzip.compress if name.endswith(".gz") else bytes
    healthy = (b"a" * 90_000 + b"\n") * 4
    lines.refuse_long_lines(Path(write(name, pack(healthy))))
    with pytest.raises(BadInput, match=f"{name}:5: the line is longer"):
        lines.refuse_long_lines(Path(write(name, pack(healthy + b"a" * 200_000 + b"\n"))))


CAPPED = """
import resource, sys
from pathlib import Path
from trainguard.checks.data.readers.files.loading import diagnosing
from trainguard.engine.bad_input import BadInput
from trainguard.engine.reporter import Reporter
from trainguard.core.settings import resolve
reporter = Reporter()
now = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (now + 2**25,) * 2)
for name in sys.argv[1:]:
    try:
        with diagnosing(reporter, {"train": [Path(name)]}):
            Path(name).read_bytes()
    except BadInput as refusal:
        print(refusal)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_line_of_a_gigabyte_is_refused_under_a_cap_on_memory():
    starts = {"a.jsonl": '{"text": "', "a.csv": "text\n", "a.json": '[{"text": "'}
    for name, start in starts.items():
        with Path(write(name, start)).open("ab") as file:
            file.truncate(2**30)
    output = subprocess.run([sys.executable, "-c", CAPPED, *starts], capture_output=True, text=True, check=True).stdout
    assert [line.partition(" MiB")[0] for line in output.splitlines()] == [
        f"{where}: the line is longer than the limit of {limit}"
        for where, limit in [("a.jsonl:1", 64), ("a.csv:2", 64), ("a.json:1", 512)]
    ]
