"""`tags-misaligned` on named-entity data, with pretrained tokenizers."""

import random

import pytest
import transformers as hf

from tests import kit

pytestmark = pytest.mark.hub

RULE = "tags-misaligned"
TOKENIZERS = {
    "google-bert/bert-base-cased": {},
    "google-bert/bert-base-uncased": {},
    "FacebookAI/roberta-base": {"add_prefix_space": True},
}
INNER_TAGS = {
    "first subword": lambda tag: None,
    "repeated": lambda tag: tag,
    "B becomes I": lambda tag: tag.replace("B-", "I-"),
}


ENTITIES = {
    "PER": ["Tchaikovsky", "Ada Lovelace", "Nefertiti", "Hypatia of Alexandria"],
    "LOC": ["Ouagadougou", "Lake Titicaca", "Reykjavik", "Ulaanbaatar", "New Caledonia"],
    "ORG": ["Interpol", "Deutsche Bundesbank", "UNESCO"],
}
TEMPLATES = [
    "PER never travelled to LOC , according to the archivists",
    "lol cannot believe ORG is relocating to LOC again",
    "Yesterday ORG unveiled an underwhelming exhibition about PER",
    "Snowboarding near LOC was unforgettable , said nobody",
    "A biography of PER was mistranslated and reprinted by ORG in LOC",
    "omg PER is sooo underrated tbh",
    "Thunderstorms delayed the delegation from ORG overnight",
]


def sentences():
    """48 generated sentences, each as its words and their tags. Many words split into several tokens."""
    rng = random.Random(0)

    def tagged(word):
        if word not in ENTITIES:
            return [(word, "O")]
        return [(part, f"{'I' if i else 'B'}-{word}") for i, part in enumerate(rng.choice(ENTITIES[word]).split())]

    rows = ([pair for word in TEMPLATES[i % len(TEMPLATES)].split() for pair in tagged(word)] for i in range(48))
    return [tuple(zip(*row, strict=True)) for row in rows]


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizer(request):
    return hf.AutoTokenizer.from_pretrained(request.param, **TOKENIZERS[request.param])


def report_of(folder, tokenizer, token_tags):
    """`token_tags(word_ids, tags)` gives each token a tag, or None."""
    data, rows = sentences(), []
    names = {name for _, tags in data for tag in tags for name in (tag, tag.replace("B-", "I-"))}
    ids = {None: -100} | {name: i for i, name in enumerate(sorted(names))}
    for words, tags in data:
        row = tokenizer(list(words), is_split_into_words=True)
        rows.append({"input_ids": row["input_ids"], "labels": [ids[tag] for tag in token_tags(row.word_ids(), tags)]})
    sizes = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "max_position_embeddings": 256}
    net = kit.model("bert", hf.AutoModelForTokenClassification, num_labels=len(ids), **sizes)
    collator, args = (
        hf.DataCollatorForTokenClassification(tokenizer),
        {"max_steps": 3, "per_device_train_batch_size": 16},
    )
    return kit.train(kit.trainer(folder, net, rows, collator, processing_class=tokenizer, args=args), select=[RULE])


@pytest.mark.parametrize("scheme", INNER_TAGS)
def test_aligned_tags_are_quiet(tmp_path, tokenizer, scheme):
    def aligned(word_ids, tags):
        for previous, word in zip([None, *word_ids], word_ids, strict=False):
            yield None if word is None else INNER_TAGS[scheme](tags[word]) if word == previous else tags[word]

    kit.quiet(report_of(tmp_path, tokenizer, aligned), RULE)


def test_word_level_tags_are_reported(tmp_path, tokenizer):
    def by_word(word_ids, tags):
        return [None, *tags, *[None] * len(word_ids)][: len(word_ids)]

    assert kit.loud(report_of(tmp_path, tokenizer, by_word)) == [RULE]
