import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, PreTrainedTokenizerFast

from tests import kit

RULE = "chat-template-foreign"
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
OWN = "<|start|>user\n{}<|end|>\n<|start|>assistant\n"
ALPACA = "### Instruction:\n{}\n\n### Response:\n"


def saved(folder, stop="<|end|>"):
    """A model with a template, which is tuned on that if it stops at the end of a turn."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", chat_template=TEMPLATE)
    tokenizer.add_tokens(["<|start|>", "<|end|>", "<|text|>"], special_tokens=True)
    tokenizer.eos_token = stop
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    kit.model(vocab_size=len(tokenizer), **ids).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def judged(folder, prompt, mode, *, masked=True, template=TEMPLATE, **settings):
    tokenizer = AutoTokenizer.from_pretrained(folder, model_input_names=["input_ids", "attention_mask"])
    tokenizer.chat_template, rows = template, []
    for text in kit.texts(longest=6):
        asked, answer = tokenizer.encode(prompt.format(text)), tokenizer.encode(text[::-1] + tokenizer.eos_token)
        rows.append({"input_ids": asked + answer, "labels": ([-100] * len(asked) if masked else asked) + answer})
    net, collator = AutoModelForCausalLM.from_pretrained(folder), DataCollatorForSeq2Seq(tokenizer)
    built = kit.trainer(folder / "out", net, rows, collator, processing_class=tokenizer)
    report = kit.judged(built, mode, **settings)
    report.findings[:] = [finding for finding in report.findings if finding.rule != "first-loss-at-chance"]
    return report


@kit.both_ways
@pytest.mark.parametrize(
    ("prompt", "masked", "said"),
    [
        pytest.param(ALPACA, True, "'### Response'", marks=pytest.mark.quick),
        (ALPACA, False, "'### Response'"),
        ("[INST] {} [/INST]", True, "'[/INST]'"),
        ("<turn>user\n{}<turn>model\n", True, "'<turn>' is not in its vocabulary"),
    ],
)
def test_another_format_is_reported_even_if_the_tokenizers_template_was_replaced(tmp_path, mode, prompt, masked, said):
    report = judged(saved(tmp_path), prompt, mode, masked=masked, template="{{ messages }}")
    finding = kit.only(report, RULE)
    assert said in finding.message and "'<|start|>assistant'" in finding.message
    assert finding.severity == "warning" and "apply_chat_template" in finding.fix


@kit.both_ways
@pytest.mark.parametrize("prompt", [OWN, OWN.format("Go on: {} Assistant:"), "Reverse {}: "])
def test_the_original_format_and_plain_prompts_are_quiet(tmp_path, mode, prompt):
    kit.quiet(judged(saved(tmp_path), prompt, mode), RULE)


@pytest.mark.quick
def test_the_original_format_with_no_other_rule(tmp_path):
    kit.quiet(judged(saved(tmp_path), OWN, "live", select=[RULE]), RULE)


@pytest.mark.parametrize(("name", "stop"), [("model", "<|text|>"), ("model-base", "<|end|>")])
def test_a_base_model_may_get_any_template(tmp_path, name, stop):
    report = judged(saved(tmp_path / name, stop), ALPACA, "live")
    assert kit.loud(report) == [] and "not known to be tuned" in str(report.not_applicable)
