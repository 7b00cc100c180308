"""Correct training recipes on tiny models. Each takes a folder and builds an unguarded Trainer."""

import datasets
import peft
import torch
import transformers as hf
import trl

from tests import kit
from tests.recipes import parts

RECIPES = {}

CHAT = (
    "{% for m in messages %}{% if m.role == 'assistant' %}w6 {% generation %}{{ m.content }} </s> {% endgeneration %}"
    "{% else %}w5 {{ m.content }} </s> {% endif %}{% endfor %}{% if add_generation_prompt %}w6 {% endif %}"
)


def recipe(build):
    RECIPES[build.__name__] = build
    return build


def labelled(label, count=16):
    return datasets.Dataset.from_list([{**row, **label(i, row["input_ids"])} for i, row in enumerate(kit.rows(count))])


def standard(folder, net, data, collator=None, **kwargs):
    return kit.trainer(folder, net, data, collator, processing_class=kit.tokenizer(), **kwargs)


def next_token():
    return hf.DataCollatorForLanguageModeling(kit.tokenizer(), mlm=False)


def exchanges():
    return zip(kit.texts(longest=6), kit.texts(longest=8, seed=1), kit.texts(longest=8, seed=2), strict=True)


@recipe
def causal(folder):
    return standard(folder, kit.model(), datasets.Dataset.from_list(kit.rows()), next_token())


@recipe
def causal_blocks(folder):
    stream = [token for row in kit.rows(40) for token in row["input_ids"]]
    blocks = [{"input_ids": stream[i : i + 16], "labels": stream[i : i + 16]} for i in range(0, 256, 16)]
    return standard(folder, kit.model("gpt2"), blocks, hf.default_data_collator)


@recipe
def causal_masked_prompts(folder):
    data = labelled(lambda i, ids: {"labels": [-100] * 3 + ids[3:]})
    return standard(folder, kit.model(), data, hf.DataCollatorForSeq2Seq(kit.tokenizer(), pad_to_multiple_of=8))


@recipe
def causal_with_everything_on(folder):
    args = {
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "warmup_steps": 1,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.01,
        "neftune_noise_alpha": 5,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "steps",
        "save_steps": 2,
        "load_best_model_at_end": True,
    }
    return standard(folder, kit.model(), kit.rows(), next_token(), args=args, eval_dataset=kit.rows(8, seed=1))


@recipe
def causal_mixed_precision(folder):
    return standard(folder, kit.model(), kit.rows(), next_token(), args={"bf16": True})


@recipe
def causal_label_smoothing(folder):
    return standard(folder, kit.model(), kit.rows(), next_token(), args={"label_smoothing_factor": 0.1})


@recipe
def masked(folder):
    collator = hf.DataCollatorForLanguageModeling(kit.tokenizer())
    return standard(folder, kit.model("bert", hf.AutoModelForMaskedLM), kit.rows(16, 12, 24), collator)


@recipe
def seq2seq(folder):
    net, answers = kit.model("t5", hf.AutoModelForSeq2SeqLM), kit.rows(seed=1)
    data = labelled(lambda i, ids: {"labels": answers[i]["input_ids"]})
    return standard(folder, net, data, hf.DataCollatorForSeq2Seq(kit.tokenizer(), net))


@recipe
def sequence_classification(folder):
    net = kit.model("bert", hf.AutoModelForSequenceClassification, num_labels=3)
    return standard(folder, net, labelled(lambda i, ids: {"label": i % 3, "text": "w5", "idx": i}))


@recipe
def token_classification(folder):
    net = kit.model("roberta", hf.AutoModelForTokenClassification, num_labels=5)
    data = labelled(lambda i, ids: {"labels": [-100, *(token % 5 for token in ids[1:-1]), -100]})
    return standard(folder, net, data, hf.DataCollatorForTokenClassification(kit.tokenizer()))


@recipe
def multi_label_classification(folder):
    kind = "multi_label_classification"
    net = kit.model("bert", hf.AutoModelForSequenceClassification, num_labels=3, problem_type=kind)
    return standard(folder, net, labelled(lambda i, ids: {"labels": [float(i >> bit & 1) for bit in range(3)]}))


@recipe
def regression(folder):
    net = kit.model("bert", hf.AutoModelForSequenceClassification, num_labels=1)
    return standard(folder, net, labelled(lambda i, ids: {"label": i / 4 - 2}))


@recipe
def question_answering(folder):
    data = labelled(lambda i, ids: {"start_positions": i % 3, "end_positions": len(ids) - 2})
    return standard(folder, kit.model("bert", hf.AutoModelForQuestionAnswering), data)


@recipe
def multiple_choice(folder):
    data = [{"input_ids": [row["input_ids"] for row in kit.rows(3, seed=i)], "label": i % 3} for i in range(16)]
    collator = hf.DataCollatorForMultipleChoice(kit.tokenizer())
    return standard(folder, kit.model("bert", hf.AutoModelForMultipleChoice), data, collator)


@recipe
def image_classification(folder):
    torch.manual_seed(0)
    net = hf.ViTForImageClassification(hf.ViTConfig(**parts.VISION, num_labels=3))
    data = [{"pixel_values": parts.noise(3, 8, 8, seed=i), "label": i % 3} for i in range(16)]
    return kit.trainer(folder, net, data, hf.default_data_collator)


@recipe
def image_classification_with_batch_norm(folder):
    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    data = [{"pixel_values": parts.noise(3, 16, 16, seed=i), "label": i % 3} for i in range(16)]
    return kit.trainer(folder, hf.ResNetForImageClassification(config), data, hf.default_data_collator)


def collate_sound(key):
    def collate(rows):
        labels = kit.collate([{"input_ids": row["labels"]} for row in rows])["labels"]
        return {key: torch.stack([row[key] for row in rows]), "labels": labels}

    return collate


@recipe
def speech_ctc(folder):
    front = {"conv_dim": (8, 8), "conv_kernel": (4, 4), "conv_stride": (2, 2), "num_conv_pos_embeddings": 4}
    net = kit.model("wav2vec2", hf.AutoModelForCTC, **front, num_conv_pos_embedding_groups=2)
    net.freeze_feature_encoder()
    data = [
        {"input_values": parts.noise(200, seed=i), "labels": row["input_ids"][:-1]} for i, row in enumerate(kit.rows())
    ]
    return kit.trainer(folder, net, data, collate_sound("input_values"))


@recipe
def speech_seq2seq(folder):
    sizes = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 1, "decoder_attention_heads": 4}
    tokens = {"decoder_start_token_id": kit.BOS, "begin_suppress_tokens": None}
    net = kit.model("whisper", hf.AutoModelForSpeechSeq2Seq, **sizes, **tokens, num_mel_bins=8, max_source_positions=10)
    data = [
        {"input_features": parts.noise(8, 20, seed=i), "labels": row["input_ids"]} for i, row in enumerate(kit.rows())
    ]
    return kit.trainer(folder, net, data, collate_sound("input_features"))


@recipe
def vision_language(folder):
    return standard(folder, parts.llava(), parts.captions(), parts.collate_captions)


@recipe
def mixture_of_experts(folder):
    net = kit.model("mixtral", num_key_value_heads=2, num_local_experts=4, output_router_logits=True)
    return standard(folder, net, kit.rows(), next_token())


@recipe
def lora(folder):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    return standard(folder, peft.get_peft_model(kit.model(), config), kit.rows(), next_token())


@recipe
def lora_classification(folder):
    net = kit.model("bert", hf.AutoModelForSequenceClassification)
    net = peft.get_peft_model(net, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    return standard(folder, net, labelled(lambda i, ids: {"label": i % 2}))


@recipe
def prompt_tuning(folder):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return standard(folder, peft.get_peft_model(kit.model("gpt2"), config), kit.rows(), next_token())


def sft(folder, data, **args):
    return parts.trl_trainer(folder, trl.SFTTrainer, trl.SFTConfig, data, None, kit.tokenizer(chat_template=CHAT), args)


def chats():
    return [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer, _ in exchanges()
    ]


@recipe
def sft_text(folder):
    return sft(folder, [{"text": f"{text} "} for text in kit.texts()])


@recipe
def sft_chat(folder):
    return sft(folder, chats())


@recipe
def sft_assistant_only(folder):
    return sft(folder, chats(), assistant_only_loss=True)


@recipe
def sft_prompt_completion(folder):
    return sft(folder, [{"prompt": prompt, "completion": f" {answer} "} for prompt, answer, _ in exchanges()])


@recipe
def sft_prompt_completion_trained_whole(folder):
    data = [{"prompt": prompt, "completion": f" {answer} "} for prompt, answer, _ in exchanges()]
    return sft(folder, data, completion_only_loss=False)


@recipe
def sft_packed(folder):
    return sft(folder, [{"text": f"{text} "} for text in kit.texts(48)], packing=True, max_length=24)


def pairs():
    return [{"prompt": prompt, "chosen": f" {good} ", "rejected": f" {bad} "} for prompt, good, bad in exchanges()]


@recipe
def dpo(folder):
    return parts.trl_trainer(folder, trl.DPOTrainer, trl.DPOConfig, pairs(), ref_model=kit.model())


@recipe
def reward_model(folder):
    net = kit.model(auto=hf.AutoModelForSequenceClassification, num_labels=1)
    return parts.trl_trainer(folder, trl.RewardTrainer, trl.RewardConfig, pairs(), net)


def variety(completions, **kwargs):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


@recipe
def grpo(folder):
    data = [{"prompt": text} for text in kit.texts()]
    args = {"num_generations": 2, "max_completion_length": 4, "max_steps": 2}
    return parts.trl_trainer(folder, trl.GRPOTrainer, trl.GRPOConfig, data, args=args, reward_funcs=variety)


@recipe
def streaming(folder):
    data = datasets.Dataset.from_list(kit.rows(32)).to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=8)
    return standard(folder, kit.model(), data, next_token())


@recipe
def streaming_with_workers(folder):
    return standard(folder, kit.model(), kit.Stream(kit.rows(32)), next_token(), args={"dataloader_num_workers": 2})


@recipe
def plain_module(folder):
    return kit.trainer(folder, kit.PlainLM())
