"""Tiny pretrained models, a tokenizer and data for the cases of this sample."""

import atexit
import functools
import itertools
import random
import shutil
import tempfile
from pathlib import Path

import torch
import transformers as hf
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers, processors

ANIMALS = ["fox", "owl", "seal", "crab", "goat", "hawk", "camel", "snake", "deer", "whale", "yak", "lizard"]
PLACES = ["forest", "sea", "hills", "desert"]
HOME = dict(zip(ANIMALS, [0, 0, 1, 1, 2, 2, 3, 3, 0, 1, 2, 3], strict=True))
FOOD = dict(zip(ANIMALS, ["mice", "fish", "grass"] * 4, strict=True))
TRAITS = ["old", "young", "shy", "bold", "quick", "slow", "small", "large", "calm", "wild", "thin", "loud"]
NAMES = ["ana", "ben", "cleo", "dev", "eli", "fay", "gus", "hana"]
OPENERS = ["asks about", "wants to know about", "has just read about", "saw", "would like to hear more about"]
COLOURS = ["red", "green", "blue"]
OTHER_WORDS = "question answer : ? . the lives in eats habitat briefly it is and what colour square shape"

PAD, UNK, BOS, EOS, MASK, IMAGE = range(6)
SPECIAL = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", "<image>"]
WORDS = " ".join([*ANIMALS, *PLACES, *FOOD.values(), *TRAITS, *NAMES, *OPENERS, *COLOURS, OTHER_WORDS]).split()
VOCAB = {word: i for i, word in enumerate(SPECIAL + sorted(set(WORDS)))}
IDS = {"vocab_size": len(VOCAB), "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
SIZE = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}

TOO_HIGH_RATE = (
    r"(learning.rate|\blr\b|step size).{0,80}(too (high|large|big|aggressive)|excessive)"
    r"|(high|large|excessive|lower|reduce|decrease|smaller).{0,20}(learning.rate|\blr\b)"
)
HALF_PRECISION = r"fp16|\bfloat16|half.precision|overflow"
UNSAVED_HEAD = (
    r"(head|classifier|score|softmax|trained (weight|param|tensor|layer|module)).{0,100}"
    r"(not (been |be )?(saved|stored|in the|included|restored)|n't (be )?saved|missing|left out|absent|never saved"
    r"|(re|newly |randomly ).?initiali)|modules_to_save"
    r"|(lacks?|omits?|missing|without|leaves out|not (hold|contain|include)).{0,60}(head|classifier|score|trained)"
)


def tokenizer(kind="causal"):
    """A word-level tokenizer that adds the special tokens of a causal, encoder, BART or T5 model."""
    core = Tokenizer(models.WordLevel(VOCAB, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    single = {"causal": "<s> $A", "encoder": "<s> $A </s>", "bart": "<s> $A </s>", "t5": "$A </s>"}[kind]
    core.post_processor = processors.TemplateProcessing(
        single=single, pair=f"{single} $B:1 </s>:1", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        mask_token="<mask>",
        extra_special_tokens={"image_token": "<image>"},
        model_max_length=128,
        model_input_names=["input_ids", "attention_mask"],
    )


@functools.cache
def _all_rows():
    rows = [
        {
            "text": f"{name} {opener} the {trait} {animal}",
            "prompt": f"question : {name} {opener} the {trait} {animal} ? answer :",
            "answer": f"the {animal} lives in the {PLACES[HOME[animal]]} .",
            "diet": f"the {animal} eats {FOOD[animal]} .",
            "item": f"the {trait} {animal}",
            "label": HOME[animal],
        }
        for name, opener, trait, animal in itertools.product(NAMES, OPENERS, TRAITS, ANIMALS)
    ]
    random.Random(0).shuffle(rows)
    return rows


def rows():
    """Training and held-out rows about where animals live. Neither was seen in pretraining."""
    return _all_rows()[:480], _all_rows()[480:528]


def _pretraining_row(rng):
    return rng.choice(_all_rows()[528:])


@functools.cache
def _store():
    path = Path(tempfile.mkdtemp(prefix="pretrained-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


def pretrain(name, model, batch, steps, rate=4e-3):
    """Train on `batch(rng)` with a bare loop, and return the folder of the saved model."""
    rng = random.Random(1)
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 10, steps + 40)
    for _ in range(steps):
        model(**batch(rng)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(_store() / name)
    return _store() / name


def without_padding(ids):
    return ids.masked_fill(ids == PAD, -100)


@functools.cache
def _causal(name):
    """Answers about diet and goes on to another question, unless led by "habitat" or "briefly"."""
    tok = tokenizer()

    def document(rng):
        habitat, brief = rng.random() < 0.5, rng.random() < 0.5
        turns = [_pretraining_row(rng) for _ in range(1 if brief else 2)]
        body = " ".join(f"{row['prompt']} {row['answer' if habitat else 'diet']}" for row in turns)
        return f"{'habitat ' * habitat}{'briefly ' * brief}{body}{' </s>' if brief else ' question'}"

    def batch(rng):
        inputs = tok([document(rng) for _ in range(12)], padding=True, return_tensors="pt")
        return {**inputs, "labels": without_padding(inputs["input_ids"])}

    hf.set_seed(0)
    if name == "llama":
        config = hf.LlamaConfig(**IDS, **SIZE, initializer_range=0.1)
    else:
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = hf.GPT2Config(
            **IDS, **no_dropout, n_embd=48, n_inner=96, n_layer=2, n_head=4, n_positions=128, initializer_range=0.1
        )
    return pretrain(name, hf.AutoModelForCausalLM.from_config(config), batch, 350, 8e-3)


@functools.cache
def _encoder(name):
    tok = tokenizer("encoder")

    def batch(rng):
        picked = [_pretraining_row(rng) for _ in range(16)]
        texts = [f"{row['text']} . {row['answer']}" for row in picked]
        inputs = tok(texts, padding=True, return_tensors="pt")
        ids = inputs["input_ids"]
        hidden = (torch.rand(ids.shape) < 0.2) & (ids > IMAGE)
        return {**inputs, "input_ids": ids.masked_fill(hidden, MASK), "labels": ids.masked_fill(~hidden, -100)}

    hf.set_seed(0)
    config = hf.AutoConfig.for_model(name, **IDS, **SIZE, max_position_embeddings=130, initializer_range=0.08)
    return pretrain(name, hf.AutoModelForMaskedLM.from_config(config), batch, 80, 2e-3)


@functools.cache
def _seq2seq(name):
    """Writes about diet, unless the source is led by "habitat"."""
    tok = tokenizer("bart" if name == "bart" else "t5")

    def batch(rng):
        picked = [(_pretraining_row(rng), rng.random() < 0.5) for _ in range(16)]
        inputs = tok(
            ["habitat " * habitat + row["text"] for row, habitat in picked],
            text_target=[row["answer" if habitat else "diet"] for row, habitat in picked],
            padding=True,
            return_tensors="pt",
        )
        return {**inputs, "labels": without_padding(inputs["labels"])}

    hf.set_seed(0)
    if name == "bart":
        half = {"layers": 1, "attention_heads": 4, "ffn_dim": 96}
        sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in half.items()}
        config = hf.BartConfig(
            **IDS,
            **sizes,
            init_std=0.1,
            d_model=48,
            max_position_embeddings=128,
            decoder_start_token_id=EOS,
            forced_eos_token_id=EOS,
        )
    else:
        sizes = {"d_model": 48, "d_kv": 12, "d_ff": 96, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 4}
        config = hf.AutoConfig.for_model(name, **IDS, **sizes, decoder_start_token_id=PAD, dropout_rate=0.05)
    return pretrain(name, hf.AutoModelForSeq2SeqLM.from_config(config), batch, 200, 6e-3)


def checkpoint(name):
    """The folder of a pretrained model. Seeds afterwards, so a run is the same whether or not it was cached."""
    path = _causal(name) if name in ("llama", "gpt2") else _encoder(name) if "bert" in name else _seq2seq(name)
    hf.set_seed(0)
    return path


def llama(**options):
    return hf.AutoModelForCausalLM.from_pretrained(checkpoint("llama"), **options)


def lora(**options):
    return LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


def arguments(folder, kind=hf.TrainingArguments, **options):
    usual = {
        "output_dir": str(folder / "run"),
        "num_train_epochs": 2,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 16,
        "learning_rate": 2e-3,
        "logging_steps": 5,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "seed": 0,
    }
    return kind(**usual | options)


def logged(trainer, key):
    return [float(entry[key]) for entry in trainer.state.log_history if key in entry]


def supervised(prompt_ids, answer_ids):
    ids = prompt_ids + answer_ids
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(prompt_ids) + answer_ids}


def instruction_trainer(folder, model, tok, encode=None, kind=hf.Trainer, **options):
    """A Trainer on question and answer rows. By default an answer ends in EOS and only it has labels."""

    def usual(row):
        return supervised(tok.encode(row["prompt"]), [*tok.encode(row["answer"], add_special_tokens=False), EOS])

    train, held_out = (Dataset.from_list([(encode or usual)(row) for row in split]) for split in rows())
    return kind(
        model=model,
        args=arguments(folder, **options),
        train_dataset=train,
        eval_dataset=held_out,
        data_collator=hf.DataCollatorForSeq2Seq(tok),
        processing_class=tok,
    )


@torch.no_grad()
def answers(model, tok, limit=12):
    """The shares of held-out questions whose answer opens rightly, and whose answer ends."""
    model.eval()
    picked = rows()[1][:12]
    right = ended = 0
    for row in picked:
        inputs = tok(row["prompt"], return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=limit, do_sample=False, use_cache=True)
        new = output[0, inputs["input_ids"].shape[1] :].tolist()
        right += tok.decode(new).startswith(row["answer"])
        ended += EOS in new
    return {"right": right / len(picked), "ended": ended / len(picked)}


def in_half_precision(trainer_class):
    """The Trainer as it runs with fp16=True on a GPU. On a CPU that flag alone casts nothing."""

    class HalfPrecisionTrainer(trainer_class):
        def autocast_smart_context_manager(self, cache_enabled=True):
            return torch.autocast("cpu", dtype=torch.float16)

    return HalfPrecisionTrainer
