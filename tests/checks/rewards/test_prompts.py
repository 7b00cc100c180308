"""The batch rules on what a trainer that generates gives its policy."""

import pytest
import torch
from tokenizers import processors

import trainguard
from tests import kit
from tests.checks.rewards import runs
from tests.checks.rewards.runs import grpo, warning


def fault(built, mode, rule):
    if mode == "check":
        return kit.only(trainguard.check(built), rule)
    with pytest.raises(trainguard.TrainGuardError) as caught:
        kit.train(built)
    assert not isinstance(caught.value.__cause__, IndexError)  # No kernel has seen it.
    return kit.only(caught.value, rule)


@kit.both_ways
@pytest.mark.parametrize("resized", [False, True])
def test_a_prompt_with_an_id_past_the_embedding(tmp_path, mode, resized):
    tokenizer, data, net = (
        kit.tokenizer(padding_side="left"),
        runs.prompts(),
        runs.policy(vocab_size=kit.VOCAB + resized),
    )
    tokenizer.add_tokens(["<think>"])
    data[5]["prompt"] += " <think>"
    built = grpo(tmp_path, data=data, net=net, tokenizer=tokenizer, shuffle_dataset=False)
    if resized:
        kit.quiet(kit.judged(built, mode), "token-id-out-of-range")
    else:
        finding = fault(built, mode, "token-id-out-of-range")
        assert (finding.severity, finding.rows, finding.evidence["token"]) == ("error", (5,), "<think>")


@kit.both_ways
@pytest.mark.parametrize(("kind", "limit"), [("gpt2", 30), ("gpt2", 20), ("llama", 30)])
def test_a_completion_that_runs_past_the_positions(tmp_path, mode, kind, limit):
    net = kit.model(kind, **{} if kind == "gpt2" else {"max_position_embeddings": 32})
    endless = {"min_new_tokens": limit}
    built = grpo(tmp_path, net=net, max_completion_length=limit, generation_kwargs=endless, max_steps=1)
    if (kind, limit) == ("gpt2", 30):
        finding = fault(built, mode, "position-out-of-range")
        assert finding.severity == ("error" if mode == "live" else "warning") and "max_completion_length" in finding.fix
    else:
        kit.quiet(kit.judged(built, mode), "position-out-of-range")


@runs.needs_trl_1
def test_an_id_from_another_sampler_is_stopped_before_the_policy_reads_it(tmp_path):
    def rollout(prompts, trainer):
        return {"prompt_ids": [[7, 8]] * 8, "completion_ids": [[9, 99]] * 8, "logprobs": [[0.0, 0.0]] * 8}

    assert fault(grpo(tmp_path, parts={"rollout_func": rollout}), "live", "token-id-out-of-range").evidence["id"] == 99


@kit.both_ways
def test_rows_without_a_prompt(tmp_path, mode):
    built = grpo(tmp_path, data=[{"problem": text} for text in kit.texts()])
    assert "needs 'prompt', and the dataset has 'problem'" in fault(built, mode, "column-missing").message


def test_too_few_prompts_for_one_round(tmp_path):
    finding = warning(trainguard.check(grpo(tmp_path, data=runs.prompts()[:1])), "config-conflict")
    assert "needs 2, but the dataset has 1" in finding.message


@kit.both_ways
@pytest.mark.parametrize(("start", "rule"), [("", "bos-missing"), ("<s> ", None), ("<s> <s> ", "double-bos")])
def test_the_start_of_a_prompt(tmp_path, mode, start, rule):
    tokenizer = kit.tokenizer(chat_template=start + runs.TEMPLATE, padding_side="left")
    adds_bos = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", kit.BOS)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    report = kit.judged(grpo(tmp_path, data=runs.prompts(chat=True), tokenizer=tokenizer, max_steps=2), mode)
    if rule:
        assert "<s>" in warning(report, rule).message
    else:
        kit.quiet(report, "bos-missing")


@runs.needs_trl_1
def test_a_check_reads_the_stored_prompts_of_a_run_with_a_rollout_func(tmp_path):
    def rollout(prompts, trainer):
        ids = trainer.model.generate(torch.tensor([[7, 8]] * len(prompts)), max_new_tokens=2).tolist()
        return {"prompt_ids": [row[:2] for row in ids], "completion_ids": [row[2:] for row in ids], "logprobs": None}

    report = trainguard.check(grpo(tmp_path, parts={"rollout_func": rollout}))
    kit.quiet(report, "reward-function-fails")
    assert report.verdict == "pass" and any("different prompts" in entry.reason for entry in report.skipped)
