"""Guard on equals guard off, bit for bit, in every kind of trainer."""

import copy
import pickle
import shutil

import datasets
import pytest
import torch
import transformers as hf
import trl
from peft import LoraConfig
from torch._dynamo.utils import counters

import trainguard
from tests import kit


@pytest.mark.parametrize(
    "args",
    [
        {},
        {"dataloader_num_workers": 2},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {"gradient_accumulation_steps": 3},
        {"eval_on_start": True, "label_smoothing_factor": 0.1},
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_mlm_with_dropout_shuffling_and_evaluation(tmp_path, args, streamed):
    def build():
        data = kit.rows(14, 12, 12) if streamed else kit.rows(14)
        return kit.trainer(
            tmp_path,
            kit.model("bert", hf.AutoModelForMaskedLM),
            kit.Stream(data) if streamed else data,
            hf.DataCollatorForLanguageModeling(kit.tokenizer(), mlm_probability=0.4),
            args={"max_steps": 7, "eval_strategy": "steps", "eval_steps": 3, **args},
            eval_dataset=kit.rows(6, seed=1),
        )

    assert kit.assert_unchanged(build).coverage.attention_reshapes > 0


def test_spawned_workers_check_and_name_rows(tmp_path):
    data = kit.rows()
    data[5]["input_ids"][0] = 999
    built = kit.trainer(tmp_path, data=data, collator=hf.DataCollatorForLanguageModeling(kit.tokenizer(), mlm=False))
    built.get_train_dataloader = lambda: built.accelerator.prepare(
        torch.utils.data.DataLoader(
            data, 4, collate_fn=built.data_collator, num_workers=1, multiprocessing_context="spawn"
        )
    )
    finding = kit.stopped(built)
    assert (finding.rows, finding.step) == ((5,), 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(tmp_path, reentrant):
    args = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    kit.assert_unchanged(lambda: kit.trainer(tmp_path, args=args))


def test_seq2seq_with_generation(tmp_path):
    data = [{**a, "labels": b["input_ids"]} for a, b in zip(kit.rows(), kit.rows(seed=1), strict=True)]

    def build():
        net = kit.model("t5", hf.AutoModelForSeq2SeqLM)
        args = {"cls": hf.Seq2SeqTrainingArguments, "predict_with_generate": True, "eval_strategy": "epoch"}
        collator = hf.DataCollatorForSeq2Seq(kit.tokenizer(), net)
        return kit.trainer(
            tmp_path,
            net,
            data,
            collator,
            cls=hf.Seq2SeqTrainer,
            args=args,
            eval_dataset=data[:4],
            compute_metrics=lambda _: {},
        )

    kit.assert_unchanged(build)


@pytest.mark.parametrize("lora", [False, True])
def test_sft(tmp_path, lora):
    def build():
        return trl.SFTTrainer(
            kit.model(),
            kit.arguments(tmp_path, trl.SFTConfig),
            train_dataset=datasets.Dataset.from_dict({"text": kit.texts()}),
            processing_class=kit.tokenizer(),
            peft_config=LoraConfig(lora_dropout=0.1) if lora else None,
        )

    kit.assert_unchanged(build)
    assert trainguard.check(build()).coverage.attention_reshapes > 0


def test_dpo(tmp_path):
    def build(rows=kit.VOCAB):
        pairs = {
            key: [f"{text} " for text in kit.texts(seed=i)] for i, key in enumerate(("prompt", "chosen", "rejected"))
        }
        return trl.DPOTrainer(
            kit.model(vocab_size=rows),
            kit.model(vocab_size=rows),
            args=kit.arguments(tmp_path, trl.DPOConfig),
            train_dataset=datasets.Dataset.from_dict(pairs),
            processing_class=kit.tokenizer(),
        )

    kit.assert_unchanged(build)
    assert kit.loud(trainguard.check(build())) == []
    assert kit.stopped(build(kit.VOCAB - 1)).rule == "token-id-out-of-range"


class OwnLoss(hf.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return model(**inputs)["loss"] * 2


@pytest.mark.parametrize("cls", [hf.Trainer, OwnLoss])
def test_compile_gets_no_extra_graph_or_break(tmp_path, cls):
    def run(train):
        torch.compiler.reset()
        counters.clear()
        args = {"torch_compile": True, "torch_compile_backend": "eager"}
        built = kit.trainer(tmp_path, kit.PlainLM(), kit.rows(16, 8, 8), cls=cls, args=args)
        train(built)
        return kit.outcome(built), dict(counters["graph_break"]), counters["stats"]["unique_graphs"]

    assert run(kit.train) == run(hf.Trainer.train)
    assert counters["stats"]["unique_graphs"] > 0


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_inside_the_model_gets_the_same_graphs(tmp_path, fullgraph):
    def run(train):
        torch.compiler.reset()
        events = []

        def backend(graph, examples):
            events.append([type(example).__name__ for example in examples])
            return lambda *inputs: events.append("called") or graph(*inputs)

        net = kit.model()
        net.model.layers[0].mlp.act_fn.forward = torch.compile(torch.sin, backend=backend, fullgraph=fullgraph)
        data, args = kit.rows(16, 8, 8), {"eval_strategy": "steps", "eval_steps": 2}
        built = kit.trainer(tmp_path, net, data, args=args, eval_dataset=data[:4])
        return train(built), (kit.outcome(built), events)

    report, outcome = run(kit.train)
    assert outcome == run(hf.Trainer.train)[1] and "called" in outcome[1]
    assert (report.verdict, kit.loud(report)) == ("pass", [])


@pytest.mark.parametrize("streamed", [False, True])
def test_checkpoints_resume_in_both_directions(tmp_path, streamed):
    def run(guarded, resume=None):
        data = kit.Stream(kit.rows(24)) if streamed else kit.rows(24)
        built = kit.trainer(
            tmp_path / "run", data=data, args={"max_steps": 8, "save_strategy": "steps", "save_steps": 3}
        )
        callback = guarded and trainguard.attach(built)
        built.train(resume_from_checkpoint=resume)
        assert not guarded or kit.loud(callback.report) == []
        return kit.outcome(built)[0]

    for saved_guarded in (False, True):
        run(saved_guarded)
        checkpoint = shutil.copytree(tmp_path / "run" / "checkpoint-3", tmp_path / f"{saved_guarded}" / "checkpoint-3")
        assert not any(b"trainguard" in file.read_bytes() for file in checkpoint.iterdir())
        assert run(True, str(checkpoint)) == run(False, str(checkpoint))


def test_rows_are_still_named_after_a_mid_epoch_resume(tmp_path):
    def build(data):
        built = kit.trainer(tmp_path, data=data, args={"save_strategy": "steps", "save_steps": 2})
        built._get_train_sampler = torch.utils.data.SequentialSampler
        return built

    data = kit.rows()
    build(data).train()
    data[13]["input_ids"][0] = 999
    built = build(data)
    trainguard.attach(built)
    with pytest.raises(trainguard.TrainGuardError) as caught:
        built.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert (caught.value.findings[0].rows, caught.value.findings[0].step) == ((13,), 4)


def test_the_model_can_be_copied_and_pickled_during_a_run_and_has_no_hooks_after(tmp_path):
    copies = []

    class Copies(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            assert b"trainguard." not in pickle.dumps(model)
            copies.extend([copy.deepcopy(model), pickle.loads(pickle.dumps(model))])

    built = kit.trainer(tmp_path, kit.PlainLM(), callbacks=[Copies()])
    kit.train(built)
    assert copies[-1].mixer._forward_pre_hooks
    batch = kit.collate(kit.rows())
    assert copies[-1](**batch)["loss"] == copies[-2](**batch)["loss"] == built.model(**batch)["loss"]
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in built.model.modules())


def test_torchs_own_layers_keep_their_evaluation_kernels(tmp_path):
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.words, self.head = torch.nn.Embedding(kit.VOCAB, 16), torch.nn.Linear(16, 1)
            self.layer = torch.nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)

        def forward(self, input_ids, labels):
            logits = self.head(self.layer(self.words(input_ids))).mean((1, 2))
            return {"loss": (logits - labels).square().mean(), "logits": logits}

    data = [{**row, "labels": 0.5} for row in kit.rows(16, 8, 8)]
    plain, guarded = (kit.trainer(tmp_path, Encoder(), data, hf.default_data_collator) for _ in range(2))
    trainguard.attach(guarded)
    assert (plain.predict(data).predictions == guarded.predict(data).predictions).all()
