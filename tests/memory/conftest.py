import json
from contextlib import redirect_stdout
from io import StringIO

import pytest
import transformers as hf

from tests import kit
from tests.memory.jobs import EIGHT_BILLION, LAYERS, LENGTH, ROWS
from trainguard import cli


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Four layers of an 8B Llama without weights, and rows of which one is long."""
    pytest.importorskip("trl")
    folder = tmp_path_factory.mktemp("plan")
    ids = {"vocab_size": 128_256, "eos_token_id": kit.EOS, "bos_token_id": kit.BOS, "num_hidden_layers": LAYERS}
    hf.LlamaConfig(architectures=["LlamaForCausalLM"], **EIGHT_BILLION, **ids).save_pretrained(folder / "model")
    kit.tokenizer().save_pretrained(folder / "model")
    texts = ["w9 " * (LENGTH - 1 if at == 17 else 20 + at) + "</s>" for at in range(32)]
    (folder / "rows.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    pairs = [{"prompt": text[:-4], "chosen": " w7 </s>", "rejected": " w8 </s>"} for text in texts[:8]]
    (folder / "pairs.json").write_text("".join(json.dumps(row) + "\n" for row in pairs))
    return folder


@pytest.fixture
def check(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def run(*options, data="rows", target="job.json", **keys):
        recipe = {"model_name_or_path": "model", "datasets": [{"path": "json", "data_files": f"{data}.json"}]}
        recipe |= {
            "dtype": "bfloat16",
            "per_device_train_batch_size": ROWS,
            "max_length": LENGTH,
            "save_strategy": "no",
        }
        (folder / "job.json").write_text(json.dumps(recipe | {"num_train_epochs": 2} | keys))
        with redirect_stdout(StringIO()) as out:
            cli.run(["check", "--format", "json", "--ignore", "layout,labels,save-would-fail", *options, target])
        return json.loads(out.getvalue())

    return run
