"""What rows of text train: where answers start and end, and how they are split into tokens."""

import random

import pytest
import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer

from tests import kit
from tests.checks.labels.runs import only_the_faulty_run_is_reported

WORDS = ["the", "cat", "sat", "on", "a", "mat", "while", "dogs", "barked", "loudly", "outside", "of", "every", "window"]
RARE = ["photosynthesis", "quizzical", "juxtaposition", "vexing", "zephyrs"]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A byte-level tokenizer, in which a space merges with the next word and rare words are split."""
    backend, file = ByteLevelBPETokenizer(), str(tmp_path_factory.mktemp("pieces") / "tokenizer.json")
    corpus = [" ".join(random.Random(i).choices([*WORDS, "Answer:", "yes", "no"], k=20)) for i in range(100)]
    backend.train_from_iterator(corpus, vocab_size=400, special_tokens=["<pad>", "<s>", "</s>"], show_progress=False)
    backend.save(file)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return lambda: hf.PreTrainedTokenizerFast(
        tokenizer_file=file, model_input_names=["input_ids", "attention_mask"], **special
    )


def sentences(count=64, words=WORDS):
    rng = random.Random(0)
    return [" ".join(rng.choices(words, k=rng.randint(8, 14))) for _ in range(count)]


def job(folder, rows, tokenizer, net=None, **kwargs):
    net = net or kit.model(vocab_size=512)
    collator = hf.DataCollatorForSeq2Seq(tokenizer)
    rows = [{"attention_mask": [1] * len(row["input_ids"]), "labels": row["input_ids"]} | row for row in rows]
    args = {"max_steps": 4, "per_device_train_batch_size": 16}
    return kit.trainer(folder, net, rows, collator, processing_class=tokenizer, args=args, **kwargs)


def answered(tokenizer, ending, opening=""):
    for i, text in enumerate(sentences()):
        masked = len(tokenizer.encode(f"{text} Answer:{opening}{ending}"))
        ids = [*tokenizer.encode(f"{text} Answer:{opening} {['yes', 'no'][i % 2]} the cat"), kit.EOS]
        yield {"input_ids": ids, "labels": [-100] * masked + ids[masked:]}


@kit.both_ways
def test_a_trailing_space_masks_the_answers_first_word(tmp_path, pieces, mode):
    report = kit.judged(job(tmp_path, answered(pieces(), " "), pieces()), mode)
    assert kit.loud(report) == ["answer-start-masked"]
    assert "' yes'" in report.findings[0].message or "' no'" in report.findings[0].message


@pytest.mark.parametrize("opening", ["", " the"])
def test_a_prompt_that_ends_at_its_marker_or_its_own_opening(tmp_path, pieces, opening):
    kit.quiet(kit.train(job(tmp_path, answered(pieces(), "", opening), pieces())), "answer-start-masked")


def with_late_token(folder, tokenizer, every):
    texts = [text + "<|end|>" * (i % every == 0) for i, text in enumerate(sentences())]
    rows = [{"input_ids": [*tokenizer.encode(text), kit.EOS]} for text in texts]
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    return job(folder, rows, tokenizer)


@kit.both_ways
@pytest.mark.parametrize("every", [1, 16])
def test_a_token_that_was_added_after_tokenizing(tmp_path, pieces, mode, every):
    report = kit.judged(with_late_token(tmp_path, pieces(), every), mode)
    assert (kit.loud(report), "special-token-split" in report.checked) == (["special-token-split"] * (every == 1), True)


@kit.both_ways
@pytest.mark.parametrize(("every", "unknown", "fires"), [(3, "<unk>", True), (60, "<unk>", False), (3, "</s>", False)])
def test_unknown_targets(tmp_path, mode, every, unknown, fires):
    tokenizer, rng = kit.tokenizer(unk_token=unknown), random.Random(0)
    rows = [
        [tokenizer.unk_token_id if rng.random() < 1 / every else i for i in row["input_ids"]] for row in kit.rows(64)
    ]
    report = kit.judged(job(tmp_path, [{"input_ids": [*ids, kit.EOS]} for ids in rows], tokenizer), mode)
    assert kit.loud(report) == ["unknown-tokens-trained"] * fires
    assert ("unknown-tokens-trained" in report.checked) == (unknown == "<unk>")
    assert ("separate unknown token" in str(report.not_applicable)) == (unknown != "<unk>")


UNSTOPPED = {
    "uneven": [row["input_ids"][:-1] for row in kit.rows(64)],
    "even, with one ending": [[*row["input_ids"][:-1], 9] for row in kit.rows(64, 8, 8)],
}
CHUNKS = {
    "chunks": [row["input_ids"][:-1] for row in kit.rows(64, 9, 9)],
    "mostly cut": [row["input_ids"][:-1][:8] for row in kit.rows(64, 7, 30)],
}


@kit.both_ways
@pytest.mark.parametrize("name", UNSTOPPED | CHUNKS)
def test_texts_without_a_stop_token(tmp_path, mode, name):
    report = kit.judged(
        job(tmp_path, [{"input_ids": ids} for ids in (UNSTOPPED | CHUNKS)[name]], kit.tokenizer()), mode
    )
    assert kit.loud(report) == ["stop-token-not-trained"] * (name in UNSTOPPED)
    assert "stop-token-not-trained" in report.checked


@kit.both_ways
@pytest.mark.parametrize("stops", [kit.EOS, [kit.EOS, kit.MASK]])
def test_a_turn_that_ends_where_generation_does_not_stop(tmp_path, mode, stops):
    tokenizer, net = kit.tokenizer(), kit.model()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} <mask> {% endfor %}"
    net.generation_config.eos_token_id = stops
    rows = [{"input_ids": [*row["input_ids"][:-1], kit.MASK]} for row in kit.rows(64)]
    report = kit.judged(job(tmp_path, rows, tokenizer, net), mode)
    assert [finding.fix for finding in report.findings] == ["Set model.generation_config.eos_token_id = [2, 3]"] * (
        stops == kit.EOS
    )
    assert "stop-token-not-trained" in report.checked


CUTS = {
    "row": lambda prompt, answer: (prompt + answer)[:16],
    "answer": lambda prompt, answer: prompt + answer[:8],
    "nothing": lambda prompt, answer: prompt + answer,
}


@kit.both_ways
@pytest.mark.parametrize("cut", CUTS)
def test_answers_that_were_cut_before_the_trainer_got_them(tmp_path, mode, cut):
    rows = []
    for prompt, answer in zip(kit.rows(64, 5, 8), kit.rows(64, 3, 18, seed=1), strict=True):
        ids, masked = CUTS[cut](prompt["input_ids"][:-1], answer["input_ids"]), len(prompt["input_ids"]) - 1
        rows.append({"input_ids": ids, "labels": [-100] * masked + ids[masked:]})
    report = kit.judged(job(tmp_path, rows, kit.tokenizer()), mode)
    assert (kit.loud(report), "answers-truncated" in report.checked) == (
        ["answers-truncated"] * (cut != "nothing"),
        True,
    )


def translations(change):
    pairs = zip(kit.rows(64), kit.rows(64, 3, 24, seed=1), strict=True)
    return [{"input_ids": source["input_ids"], "labels": change(target["input_ids"])} for source, target in pairs]


DECODERS = {
    "healthy": ({}, lambda ids: ids, None),
    "bart's opening": ({"decoder_start_token_id": kit.EOS}, lambda ids: [kit.BOS, *ids], None),
    "start twice": ({"decoder_start_token_id": kit.MASK}, lambda ids: [kit.MASK, *ids], "decoder-start-mismatch"),
    "no stop": ({}, lambda ids: ids[:-1], "stop-token-not-trained"),
    "cut at 8": ({}, lambda ids: [*ids[:-1][:7], kit.EOS], "answers-truncated"),
}


def translating(folder, name):
    config, change, _ = DECODERS[name]
    return job(folder, translations(change), kit.tokenizer(), kit.model("t5", hf.AutoModelForSeq2SeqLM, **config))


@kit.both_ways
@pytest.mark.parametrize("name", DECODERS)
def test_the_labels_of_a_decoder(tmp_path, mode, name):
    report, rule = kit.judged(translating(tmp_path, name), mode), DECODERS[name][2]
    assert kit.loud(report) == [rule] * bool(rule)
    assert "decoder-start-mismatch" in report.checked


def test_a_generation_config_with_another_start_token(tmp_path):
    net = kit.model("t5", hf.AutoModelForSeq2SeqLM)
    net.generation_config.decoder_start_token_id = kit.BOS
    report = kit.train(job(tmp_path, translations(list), kit.tokenizer(), net))
    assert kit.only(report, "decoder-start-mismatch").evidence == {"trained": kit.PAD, "generation": kit.BOS}


TAGS = {
    "by word": lambda tags, sizes: tags + [-100] * (sum(sizes) - len(tags)),
    "by word, filled with O": lambda tags, sizes: tags + [0] * (sum(sizes) - len(tags)),
    "first piece": lambda tags, sizes: [
        t for tag, n in zip(tags, sizes, strict=True) for t in [tag] + [-100] * (n - 1)
    ],
    "every piece": lambda tags, sizes: [t for tag, n in zip(tags, sizes, strict=True) for t in [tag] * n],
}


def tagged(folder, tokenizer, name):
    rows = []
    for text in sentences(words=WORDS + RARE):
        split = [tokenizer.encode(f" {word}") for word in text.split()]
        tags = [int(word in ("cat", "dogs", "mat", "zephyrs")) for word in text.split()]
        rows.append({"input_ids": [i for ids in split for i in ids], "labels": TAGS[name](tags, list(map(len, split)))})
    net = kit.model("bert", hf.AutoModelForTokenClassification, vocab_size=512, max_position_embeddings=128)
    return job(folder, rows, tokenizer, net)


@kit.both_ways
@pytest.mark.parametrize("name", TAGS)
def test_tags_over_subwords(tmp_path, pieces, mode, name):
    report = kit.judged(tagged(tmp_path, pieces(), name), mode)
    assert (kit.loud(report), "tags-misaligned" in report.checked) == (["tags-misaligned"] * ("word" in name), True)


FAULTY_OR_NOT = {
    "answer-start-masked": lambda folder, tokenizer, faulty: job(folder, answered(tokenizer, " " * faulty), tokenizer),
    "special-token-split": lambda folder, tokenizer, faulty: with_late_token(folder, tokenizer, 1 if faulty else 16),
    "tags-misaligned": lambda folder, tokenizer, faulty: tagged(
        folder, tokenizer, "by word" if faulty else "every piece"
    ),
    "decoder-start-mismatch": lambda folder, _, faulty: translating(folder, "start twice" if faulty else "healthy"),
    "unknown-tokens-trained": lambda folder, _, faulty: job(
        folder, [{"input_ids": [7, *[kit.UNK] * faulty, *row["input_ids"]]} for row in kit.rows(64)], kit.tokenizer()
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("rule", FAULTY_OR_NOT)
def test_each_rule_alone(tmp_path, pieces, rule):
    runs = (FAULTY_OR_NOT[rule](tmp_path, pieces(), faulty) for faulty in (True, False))
    only_the_faulty_run_is_reported(rule, *runs)


def test_reserved_tokens_that_share_one_frozen_row(tmp_path, pieces):
    tokenizer, net = pieces(), kit.model(vocab_size=512)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|a|>", "<|b|>"]})
    table, last = net.get_input_embeddings().requires_grad_(False).weight, len(tokenizer) - 1
    table[last - 1 : last + 1] = torch.randn(16) * 0.02
    report = kit.train(
        job(tmp_path, [{"input_ids": [last, *row["input_ids"]]} for row in kit.rows(64)], tokenizer, net)
    )
    assert "another added token" in kit.only(report, "new-tokens-frozen").message
