"""The probes call models that take images or sound, that need labels, or that a loop feeds from tuples."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests import kit
from tests.gpu import kit as gpu
from tests.gpu.test_experiments import PROBES, OwnModel, probed
from tests.recipes import parts
from trainguard import LoopGuard
from trainguard.probes.tiny_model import tiny_model

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow


def reloaded(folder, net, dtype):
    net.save_pretrained(folder / "base")
    return type(net).from_pretrained(folder / "base", dtype=dtype, device_map="auto")


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=slow)])
def test_a_large_vision_language_model_in_half_precision(tmp_path, too_large_to_copy, dtype):
    def collate(rows):
        batch = parts.collate_captions(rows)
        return batch | {"pixel_values": batch["pixel_values"].to(dtype)}

    net = reloaded(tmp_path, parts.llava(), dtype)
    net.model.language_model.layers[1].self_attn.is_causal = False
    net.model.vision_tower.requires_grad_(False)
    data = [row | {"input_ids": row["input_ids"][:9]} for row in parts.captions()]
    found = probed(tmp_path, net, collate, data)
    assert found == [("future-token-leak", "model.language_model.layers.1.self_attn")]


def test_a_tiny_speech_model_takes_sound_in_the_dtype_of_the_real_one():
    sizes = {"d_model": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 4}
    config = hf.WhisperConfig(encoder_layers=1, decoder_layers=1, num_mel_bins=4, **sizes)
    tiny = tiny_model(hf.WhisperModel(config).half(), torch.device("cpu"))
    output = tiny(torch.randn(1, 4, 8).half(), decoder_input_ids=torch.tensor([[1, 2]]))
    assert output.last_hidden_state.dtype == torch.float32


@pytest.mark.parametrize("side", [pytest.param(4, marks=slow), 20])
def test_patches_of_all_rows_along_one_axis(tmp_path, too_large_to_copy, side):
    text = {"vocab_size": kit.VOCAB, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": kit.BOS, "eos_token_id": kit.EOS}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [0]}
    config = hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=parts.IMAGE)

    def collate(rows):
        batch = kit.collate([{"input_ids": [parts.IMAGE] * (side**2 // 4) + row["input_ids"]} for row in rows])
        is_image = batch["input_ids"] == parts.IMAGE
        batch["labels"][is_image] = -100
        images = {"pixel_values": torch.randn(len(rows) * side**2, 96), "mm_token_type_ids": is_image.int()}
        return batch | images | {"image_grid_thw": torch.tensor([[1, side, side]] * len(rows))}

    net = reloaded(tmp_path, hf.Qwen2_5_VLForConditionalGeneration(config), torch.bfloat16)
    assert probed(tmp_path, net, collate) == []


class NeedsLabels(OwnModel):
    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.head(self.words(input_ids))
        loss = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return {"loss": loss, "logits": logits.view(logits.shape[1], len(logits), -1)}


def test_a_model_that_needs_labels_gets_them(tmp_path):
    report = kit.train(gpu.trainer(tmp_path, NeedsLabels(), args={"max_steps": 1}), **gpu.UNTRAINED)
    assert kit.only(report, "reshape-mixes-axes")


def after_a_loop_over_tuples(net, loss):
    optimizer = torch.optim.SGD(net.cuda().train().parameters(), 1e-3)
    guard = LoopGuard(None, net, optimizer, **gpu.UNTRAINED)
    for (ids,) in guard.watch([(torch.randint(5, kit.VOCAB, (4, 8)),) for _ in range(2)]):
        loss(ids.cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return guard.report


def test_a_loop_over_tuples_is_probed_with_the_arguments_of_its_call():
    net = OwnModel(ahead=1)
    report = after_a_loop_over_tuples(net, lambda ids: net(ids, labels=ids)["loss"])
    assert [(it.rule, it.location) for it in report.findings if it.rule in PROBES] == [("future-token-leak", "mixer")]
    assert [entry for entry in report.skipped if entry.rule in PROBES] == []
    assert net.calls == 2


def test_a_loop_that_calls_only_parts_of_the_model_is_told_so():
    net = nn.Sequential(nn.Embedding(kit.VOCAB, 8), nn.Linear(8, kit.VOCAB))
    report = after_a_loop_over_tuples(net, lambda ids: F.cross_entropy(net[1](net[0](ids)).mT, ids))
    reasons = {entry.rule: entry.reason for entry in report.skipped}
    assert all("did not see the loop call the model" in reasons[rule] for rule in PROBES)
