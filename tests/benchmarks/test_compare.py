from dataclasses import replace

import pytest

from benchmarks.compare import cases, tables, trial


@pytest.mark.slow
def test_a_crash_is_told_from_a_diagnosis_and_a_tool_that_did_not_run_is_absent():
    tools = ["Trainer", "trainguard"]
    trial.warm_up(tools)
    names = [cases.CONTROL, "token_id_beyond_vocabulary", "padding_in_the_loss", "lora"]
    trials = {tool: {case: trial.run(case, tool) for case in names} for tool in tools}
    trials["torch-audit"] = {
        case: replace(plain, alarms=[("always", "padding")], digest="other")
        for case, plain in trials["Trainer"].items()
    }
    text = tables.render(trials)
    assert "| Trainer | 1 of 2 | 0 of 2 | 0 of 1 | 0 of 1 |" in text
    assert "| trainguard | 2 of 2 | 2 of 2 | 0 of 1 | 0 of 1 |" in text
    assert "| torch-audit | 1 of 2 | 0 of 2 | 0 of 1 | 1 of 1 |" in text
    assert "| guardtower | absent |" in text
