import json

import pytest
from transformers import TrainingArguments

from trainguard.checks.config.readers.read import MAX_BYTES, inline_json, read_config
from trainguard.checks.config.readers.types import typed_values
from trainguard.engine.bad_input import BadInput
from trainguard.preflight.dialects.keys import LanguageModelingKeys

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{i}: &a{i} {{<<: [*a{i - 1}, *a{i - 1}]}}\n" for i in range(1, 30))
LONG = f"a: &a {'x' * 150_000}\n"
ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 50))


@pytest.fixture
def read(tmp_path):
    def read(content, name="c.yaml", overrides=()):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(tmp_path / name, overrides)

    return read


def values(config):
    return {key: entry.value for key, entry in config.entries.items()}


def test_yaml_keys_keep_their_lines(read):
    config = read("# note\nseed: 1\n\nnested:\n  seed: 2\nlast: x\n")
    assert values(config) == {"seed": 1, "nested": {"seed": 2}, "last": "x"}
    assert [config.where(key).rpartition(":")[2] for key in config.entries] == ["2", "4", "6"]


def test_json_keys_keep_their_lines(read):
    document = {"seed": 1, "nested": {"seed": 2}, "text": 'a "b": [{', "last": 2e-5}
    config = read(json.dumps(document, indent="\t"), "c.json")
    assert values(config) == document
    assert [config.where(key).rpartition(":")[2] for key in config.entries] == ["2", "3", "6", "7"]


@pytest.mark.parametrize(("name", "encoding"), [("c.yaml", "utf-8"), ("c.yaml", "utf-8-sig"), ("c.json", "utf-8")])
def test_files_as_windows_saves_them(read, encoding, name):
    config = read('{\r\n"run_name": "café"\r\n}\r\n'.encode(encoding), name)
    assert values(config) == {"run_name": "café"}
    assert config.where("run_name").endswith(":2")


@pytest.mark.parametrize("name", ["c.yaml", "c.json"])
def test_nested_repeats_and_keys_on_one_line(read, name):
    config = read('{"a": {"x": 1,\n"x": 2},\n"b": [{"x": 1}, {"x": 2}], "c": {"x": 1},\n"c": {"x": 1}}', name)
    places = [(key, where.partition(name)[2]) for key, where in config.shadowed]
    assert places == [("a.x", ":1:8"), ("c", ":3:28")]


def test_merges_are_no_duplicates(read):
    config = read("base: &base {seed: 1, bf16: true}\n<<: *base\nseed: 2\n")
    assert (values(config)["seed"], values(config)["bf16"], config.shadowed) == (2, True, [])


def test_overrides_win_and_say_where_they_came_from(read):
    config = read("seed: 1\nrun_name: x\n", overrides=["seed=3", "optim_args=a=1", "run_name="])
    assert values(config) == {"seed": 3, "optim_args": "a=1", "run_name": None}
    assert config.where("seed") == "--set seed"
    with pytest.raises(BadInput, match="KEY=VALUE"):
        read("seed: 1", overrides=["seed"])


REFUSED = {
    "empty": ("c.yaml", " \n", "empty"),
    "list": ("c.yaml", "- a\n", "mapping"),
    "json list": ("c.json", "[1]", "mapping"),
    "syntax": ("c.yaml", "a: 1\nb: c: d\n", r"c.yaml:2: not valid YAML"),
    "json syntax": ("c.json", '{\n"a": 1\n"b": 2}', r"c.json:3: not valid JSON"),
    "control character": ("c.yaml", "a: 1\nb: \x07\n", r"c.yaml:2: not valid YAML"),
    "code page": ("c.yaml", b"a: 1\nb: caf\xe9\n", r"c.yaml:2: .*UTF-8"),
    "utf-16": ("c.yaml", "a: 1".encode("utf-16"), r"c.yaml:1: .*save the file as UTF-8"),
    "utf-16 without a mark": ("c.yaml", "a: 1".encode("utf-16-le"), r"c.yaml:1: .*save the file as UTF-8"),
    "utf-16 json without a mark": ("c.json", "{}".encode("utf-16-le"), r"c.json:1: .*save the file as UTF-8"),
    "json with a mark": ("c.json", "\ufeff{}", r"c.json:1: .*without a byte order mark"),
    "no-break space": ("c.yaml", "a:\xa01\nb: 2\n", r"c.yaml:1: .*no-break space"),
    "tab": ("c.yaml", "a:\n\tb: 1\n", r"c.yaml:2: .*tab; replace it with spaces"),
    "curly quotes": ("c.yaml", "a: \u201cb: c\u201d\n", r"c.yaml:1: .*curly"),
    "curly json": ("c.json", "{\u201ca\u201d: 1}", r"c.json:1: .*curly"),
    "python tag": ("c.yaml", "a: !!python/name:os.getcwd\n", "not valid YAML"),
    "date": ("c.yaml", "a: 2024-13-45\n", "not valid YAML"),
    "size": ("c.yaml", "a: " + "x" * MAX_BYTES, "256 KiB"),
    "depth": ("c.yaml", "a: " + "[" * 5000, "nested too deeply"),
    "json depth": ("c.json", '{"a": ' + "[" * 5000, "nested too deeply"),
    "depth by alias": ("c.yaml", ALIAS_TOWER, "nested too deeply"),
    "bomb": ("c.yaml", BOMB, "aliases expanded"),
    "merge bomb": ("c.yaml", MERGE_BOMB, "aliases expanded"),
    "repeated text": ("c.yaml", f"{LONG}b: [{'*a, ' * 15_000}]\n", r"c.yaml:1: .*1,000,000 characters"),
    "repeated text in nested aliases": ("c.yaml", f"{LONG}b: &b [*a, *a, *a]\nc: [*b, *b]\n", "1,000,000 characters"),
    "merged text": ("c.yaml", f"a: &a {{k: {'x' * 150_000}}}\nb: [{'{<<: *a}, ' * 9}]\n", "1,000,000 characters"),
    "repeated key": ("c.yaml", f"{LONG}b: [{'{*a : 1}, ' * 9}]\n", "1,000,000 characters"),
    "long key": ("c.yaml", f"? {'x' * 2000}\n: {{a: 1}}\n", "c.yaml:1: this key is too long: the limit is 1,000"),
    "long json key": ("c.json", json.dumps({"x" * 100_000: dict.fromkeys(range(9000), 1)}), "limit is 1,000 char"),
    "cycle": ("c.yaml", "a: &a [*a]\n", "contains itself"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(read, case):
    name, content, message = REFUSED[case]
    with pytest.raises(BadInput, match=message):
        read(content, name)


def test_the_limits_hold_for_an_override_and_for_json_in_a_value(read):
    with pytest.raises(BadInput, match=r"--set a:1: .*1,000,000 characters"):
        read("seed: 1", overrides=[f"a=[&a {'x' * 50_000}{', *a' * 30}]"])
    assert inline_json('{"a": {"b": 1}}', "here") == {"a": {"b": 1}}
    with pytest.raises(BadInput, match=r"here: .*nested too deeply"):
        inline_json('{"a": ' + "[" * 5000, "here")


def test_a_long_template_may_be_shared_by_alias(read):
    config = read(f"a: &a {'x' * 10_000}\nb: [{'{template: *a}, ' * 50}]\n")
    assert config.value("b") == [{"template": "x" * 10_000}] * 50


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("learning_rate: 2e-5", 2e-5),
        ("eval_strategy: no", "no"),
        ("save_strategy: 'no'", "no"),
        ("run_name: 1.10", "1.10"),
        ("model_revision: 0123456", "0123456"),
        ("bf16: 'False'", False),
        ("block_size: '64'", 64),
        ("max_steps: 12.0", 12),
        ("report_to: none", "none"),
        ("label_names: labels", ["labels"]),
        ("lr_scheduler_kwargs: {num_cycles: 2}", {"num_cycles": 2}),
    ],
)
def test_values_take_the_type_of_their_field(read, line, expected):
    config = read(line)
    (value,) = (typed_values(config, TrainingArguments) | typed_values(config, LanguageModelingKeys)).values()
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    "line", ["learning_rate: fast", "learning_rate: .nan", "max_steps: 1.5", "seed: true", "bf16: 2", "optim: [a]"]
)
def test_wrong_types_name_key_and_line(read, line):
    with pytest.raises(BadInput, match=f"c.yaml:2: {line.partition(':')[0]} must be"):
        typed_values(read("\n" + line), TrainingArguments)
