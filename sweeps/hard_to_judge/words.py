"""A small language, its tokenizer, and tiny models that fit it."""

import random
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BertConfig, LlamaConfig, PreTrainedTokenizerFast

TOPICS = {
    "sport": ["match", "team", "goal", "coach", "race", "ball"],
    "food": ["soup", "bread", "cake", "salad", "cheese", "pie"],
    "music": ["song", "band", "piano", "choir", "drum", "album"],
    "travel": ["train", "hotel", "map", "flight", "ferry", "tent"],
}
MOODS = {"bad": ["poor", "dull", "awful", "weak"], "good": ["fine", "great", "lovely", "superb"]}
NAMES = ["anna", "ben", "carla", "dev", "emil", "fay", "gus", "hana", "ivan", "jo", "kim", "leo"]
PLACES = ["oslo", "lima", "cairo", "rome", "delhi", "quito", "paris", "tokyo"]
VERBS = ["saw", "found", "chose", "missed", "showed", "sold"]
TIMES = ["today", "yesterday", "again", "twice", "early", "late"]
DIGITS = list("0123456789")
OTHER = (
    "the and in . ? ! : , who where what topic mood is it about yes no repeat tell a story well friend "
    "sorry i cannot help with that times answer thanks for asking nowhere user assistant"
)
SPECIAL = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", "<turn>"]
VOCABULARY = [
    *SPECIAL,
    *(word for group in (TOPICS, MOODS) for name, members in group.items() for word in (name, *members)),
    *NAMES,
    *PLACES,
    *VERBS,
    *TIMES,
    *DIGITS,
    *OTHER.split(),
]
CHAT_TEMPLATE = (
    "<s> {% for message in messages %}<turn> {{ message.role }} {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<turn> assistant {% endif %}"
)
IDS = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


@dataclass(frozen=True)
class Sentence:
    """Such as `anna saw the fine soup and the pie in oslo today .`"""

    text: str
    name: str
    topic: int
    mood: int
    place: str | None


def sentence(rng: random.Random, topic: int | None = None, mood: int | None = None, places: float = 0.5) -> Sentence:
    topic = rng.randrange(len(TOPICS)) if topic is None else topic
    mood = rng.randrange(len(MOODS)) if mood is None else mood
    first, second = rng.sample(list(TOPICS.values())[topic], 2)
    name, adjective = rng.choice(NAMES), rng.choice(list(MOODS.values())[mood])
    place = rng.choice(PLACES) if rng.random() < places else None
    ending = (f" in {place}" if place else "") + (f" {rng.choice(TIMES)}" if rng.random() < 0.5 else "")
    text = f"{name} {rng.choice(VERBS)} the {adjective} {first} and the {second}{ending} ."
    return Sentence(text, name, topic, mood, place)


def tokenizer(decoder: bool = False) -> Any:
    """One token a word. An encoder's text gets a first and a last token, and a decoder's only the first."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A" if decoder else "<s> $A </s>",
        pair="<s> $A </s> $B </s>",
        special_tokens=[("<s>", 2), ("</s>", 3)],
    )
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        **dict(zip(("pad_token", "unk_token", "bos_token", "eos_token", "mask_token"), SPECIAL, strict=False)),
        model_max_length=64,
        model_input_names=["input_ids", "attention_mask"],
        chat_template=CHAT_TEMPLATE if decoder else None,
    )


def bert(kind: Any, **settings: Any) -> Any:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    # Dropout in attention would double the cost of a step.
    others = {"max_position_embeddings": 64, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.1}
    return kind(BertConfig(**{**IDS, **sizes, **others, **settings}))


def llama(kind: Any) -> Any:
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    return kind(LlamaConfig(**IDS, **sizes, max_position_embeddings=64, initializer_range=0.05))
