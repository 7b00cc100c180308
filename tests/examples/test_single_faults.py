import re

from examples import aliasing_collator, grouped_query_view, rotary_kernel


def sections(example, capsys):
    example.main()
    return capsys.readouterr().out.split("\n== ")[1:]


def losses(section):
    return re.findall(r"trains, loss (\S+)", section)


def is_healthy(section):
    plain, guarded = losses(section)
    return plain == guarded and not re.search(r"(error|warning)\[", section)


def test_the_aliasing_collator_is_repaired(capsys):
    faulty, correct = sections(aliasing_collator, capsys)
    assert "Without the guard: IndexError" in faulty and "warning[labels-alias-inputs]" in faulty
    assert is_healthy(correct) and losses(faulty) == losses(correct)[:1]


def test_the_grouped_query_view_is_explained(capsys):
    legal, faulty, fixed = sections(grouped_query_view, capsys)
    assert "Without the guard: RuntimeError: view size" in faulty
    assert "error[noncontiguous-view]" in faulty and "grouped_query_view.py:" in faulty
    assert is_healthy(legal) and is_healthy(fixed)


def test_one_complaint_of_the_rotary_kernel_gets_two_diagnoses(capsys):
    caller, stale, rebuilt, contracts = sections(rotary_kernel, capsys)
    for section, rule in ((caller, "kernel-contract"), (stale, "stale-extension")):
        assert "Without the guard: RuntimeError: tokens must have 4 dimensions" in section
        assert re.findall(r"error\[(.*?)\]", section) == [rule]
    assert is_healthy(rebuilt)
    assert re.findall(r"error\[(.*?)\]", contracts) == ["kernel-contract", "stale-extension"]
