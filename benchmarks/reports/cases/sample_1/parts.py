"""Tiny tokenizers, data and pretrained models that the cases of this sample share."""

import atexit
import functools
import random
import shutil
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    BertConfig,
    BertForPreTraining,
    BertTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


def arguments(folder, kind=TrainingArguments, **changes):
    usual = {
        "output_dir": str(folder / "run"),
        "max_steps": 60,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 32,
        "logging_steps": 5,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "seed": 0,
    }
    return kind(**usual | changes)


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def share(flags):
    flags = list(flags)
    return sum(map(float, flags)) / len(flags)


class Interruption(TrainerCallback):
    """Ends a run early, as the time limit of a cluster does."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_training_stop = True


def checkpoint(build):
    """Turns `build(path)` into a function that builds once a process and returns the path. Seed after calling it."""

    @functools.cache
    def path():
        place = Path(tempfile.mkdtemp(prefix=f"{build.__name__}_"))
        atexit.register(shutil.rmtree, place, ignore_errors=True)
        set_seed(0)
        build(place)
        return str(place)

    return path


def pretrain(model, loss_of_a_batch, steps, rate):
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    model.train()
    for _ in range(steps):
        loss_of_a_batch().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def word_tokenizer(words, template="<s> $A", reserved=()):
    vocabulary = {word: i for i, word in enumerate(dict.fromkeys(["<unk>", "<s>", "</s>", "<pad>", *words, *reserved]))}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("<s>", 1), ("</s>", 2)])
    core.add_special_tokens(list(reserved))
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        model_input_names=["input_ids", "attention_mask"],
    )


def words(text):
    return text.split()


# News snippets, for the encoders.

TOPICS = {
    "sport": words("match goal coach league striker referee stadium trophy season derby keeper penalty"),
    "money": words("bank loan profit market shares budget invoice tax bond merger wages pension"),
    "health": words("doctor clinic fever vaccine nurse surgery diet therapy virus dose ward injury"),
    "travel": words("hotel flight beach ticket luggage cruise passport island tour ferry resort visa"),
}
FILLER = words("the a new old of in on for with and after before this that big small today again local early")
LINKS = words("then so also")
DISEASES = words("asthma measles malaria anemia eczema cholera mumps rabies")
COMPLAINTS = words("attack infection syndrome")


def snippet(rng, topic, shortest=6, longest=14):
    length = rng.randint(shortest, longest)
    own = length // 2
    chosen = rng.choices(list(TOPICS.values())[topic], k=own) + rng.choices(FILLER, k=length - own)
    rng.shuffle(chosen)
    return " ".join(chosen)


def news(count, seed, **lengths):
    rng = random.Random(seed)
    topics = [rng.randrange(len(TOPICS)) for _ in range(count)]
    return [snippet(rng, topic, **lengths) for topic in topics], topics


def news_dataset(tokenizer, count, seed, style=str):
    texts, topics = news(count, seed)
    return Dataset.from_dict({**tokenizer([style(text) for text in texts]), "labels": topics})


def bert_tokenizer():
    known = [*words("[PAD] [UNK] [CLS] [SEP] [MASK] ."), *FILLER, *LINKS, *DISEASES, *COMPLAINTS]
    known += [word for topic in TOPICS.values() for word in topic]
    return BertTokenizer(vocab={word: i for i, word in enumerate(known)}, do_lower_case=True, model_max_length=64)


def bert_config(**changes):
    return BertConfig(
        vocab_size=len(bert_tokenizer()),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
        **changes,
    )


@checkpoint
def bert(path):
    """Learns to fill masks, and to tell from the pooled output which content words a snippet holds."""
    tokenizer, model = bert_tokenizer(), BertForPreTraining(bert_config(initializer_range=0.1))
    bag = torch.nn.Linear(model.config.hidden_size, len(tokenizer))
    texts, _ = news(2048, seed=100)
    rows = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
    stop_words = torch.tensor(tokenizer.convert_tokens_to_ids(FILLER))

    def loss():
        ids = rows[torch.randint(len(rows), (32,))]
        is_word = ids > tokenizer.mask_token_id
        hidden = is_word & (torch.rand(ids.shape) < 0.15)
        states = model.bert(ids.masked_fill(hidden, tokenizer.mask_token_id), attention_mask=ids != 0)
        filled = torch.nn.functional.cross_entropy(model.cls.predictions(states[0][hidden]), ids[hidden])
        is_content = is_word & ~torch.isin(ids, stop_words)
        return filled - bag(states[1]).log_softmax(-1).gather(1, ids)[is_content].mean()

    pretrain(torch.nn.ModuleList([model, bag]), loss, steps=350, rate=6e-3)
    model.config.initializer_range = 0.02
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


# Facts about people, for the language models.

NAMES = words("anna boris clara david elena felix greta hugo irene jonas karin leo mona nils olga paul")
COLOURS = words("red green blue yellow")
THINGS = words("apples boats hats kites lamps bikes cups shoes")
TOWNS = words("oslo lima cairo perth turin")
OPENINGS = ["tell me about", "what about", "who is", "please describe", "say more about", "do you know"]
RESERVED = ["<|reserved_0|>", "<|reserved_1|>", "<|user|>", "<|assistant|>", "<|end_of_turn|>", "<|reserved_2|>"]


def liking(name):
    number = NAMES.index(name)
    return f"{COLOURS[number // 4]} {THINGS[number % 8]}"


def town(name):
    return TOWNS[NAMES.index(name) % 5]


def answer(name):
    return f"{name} likes {liking(name)} ."


def questions(count, seed):
    """Pairs of a question and the name that it asks about."""
    rng = random.Random(seed)
    return [
        (f"{rng.choice(['', 'hello ', 'now ', 'well '])}{rng.choice(OPENINGS)} {name} ?", name)
        for name in rng.choices(NAMES, k=count)
    ]


def prompt(question):
    return f"question : {question} answer :"


def story(rng):
    sentences = []
    for question, name in questions(rng.randint(3, 4), rng.random()):
        facts = [f"likes {liking(name)}", f"lives in {town(name)}"]
        facts.append("owns {} , {} and {}".format(*rng.sample(THINGS, 3)))
        sentences.append(f"{prompt(question) if rng.random() < 0.2 else question} {name} {rng.choice(facts)} .")
    return " ".join(sentences)


@checkpoint
def llama(path):
    """A base model. As in real ones, the reserved chat tokens never occur in pretraining and share one vector."""
    known = words(" ".join(OPENINGS) + " hello now well question answer : ? . , likes lives in and owns")
    tokenizer = word_tokenizer([*known, *NAMES, *COLOURS, *THINGS, *TOWNS], reserved=RESERVED)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=128,
        pad_token_id=tokenizer.pad_token_id,
    )
    model, rng = LlamaForCausalLM(config), random.Random(0)
    rows = tokenizer([story(rng) + " </s>" for _ in range(1024)], padding=True, return_tensors="pt")["input_ids"]

    def loss():
        ids = rows[torch.randint(len(rows), (8,))]
        return model(ids, labels=ids.masked_fill(ids == tokenizer.pad_token_id, -100)).loss

    pretrain(model, loss, steps=450, rate=8e-3)
    unused = tokenizer.convert_tokens_to_ids(RESERVED)
    with torch.no_grad():
        for table in (model.model.embed_tokens.weight, model.lm_head.weight):
            table[unused] = table[unused].mean(0)
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
