"""Why a load has failed, or has passed over the trained weights. Each function gives a message and a fix."""

from trainguard.checks.inference.facts import FailedLoad, MissingFiles, ModelInUse
from trainguard.core.wording import some

_HEAD_TENSORS = 2
_PARTS = {
    "config": (
        "config.json",
        "Save a Transformers model with save_pretrained. A plain nn.Module writes no config: build it again with "
        "your own class, and call load_state_dict",
    ),
    "weights": (
        "weights file that from_pretrained reads (model.safetensors or pytorch_model.bin)",
        "Save the trained model there, with trainer.save_model or model.save_pretrained",
    ),
    "adapter": (
        "adapter_config.json",
        "Save the PeftModel with save_pretrained. Load a merged or fully fine-tuned model without PEFT",
    ),
    "tokenizer": (
        "tokenizer files, such as tokenizer.json or a vocabulary",
        "Save the run's tokenizer there with save_pretrained. If the model has none, load only its feature extractor "
        "or image processor",
    ),
    "processor": (
        "preprocessor_config.json",
        "Save the run's processor there with save_pretrained, or load it from the base model",
    ),
}


def missing_files(files: MissingFiles) -> tuple[str, str]:
    if files.part == "folder":
        return f"from_pretrained takes a folder, and {files.folder} is a file", f"Load from {files.elsewhere!r}"
    lacking, fix = _PARTS[files.part]
    message = f"{files.folder} has no {lacking}"
    if files.part == "weights" and files.other_weights:
        message += f", but has {some(files.other_weights)}"
        fix = "Save the model with save_pretrained, or load that file with load_state_dict"
    if files.elsewhere:
        return (
            f"{message}. The folder {files.elsewhere} has what is missing",
            f"Load from {files.elsewhere!r}, if that is the model you mean",
        )
    return f"{message}: it was not saved there" if not files.other_weights or files.part != "weights" else message, fix


def mismatch(load: FailedLoad) -> tuple[str, str]:
    if load.shapes:
        return _shapes(load)
    if load.saved_has_adapter:
        return (
            "the saved weights are those of a PEFT model, and this model has no LoRA adapter",
            "Wrap the model with get_peft_model and the run's LoraConfig first, or use PeftModel.from_pretrained",
        )
    if load.prefix:
        old, new = (f"the prefix {each!r}" if each else "no prefix" for each in load.prefix)
        return (
            f"the model was saved in another wrapper: the saved keys have {old}, and this model's have {new}",
            "Load the weights into the same wrapper or submodule that was saved, or rename the keys",
        )
    return (
        f"the model has other layers than the saved one: {_keys(load.missing, load.unexpected)}",
        "Build the model with the class and arguments that the run used, and pass the state dict itself",
    )


def with_skipped_keys(model: ModelInUse, message: str, fix: str) -> tuple[str, str]:
    """A lenient load explains why trained weights are absent."""
    if not model.missing or model.other_base:
        return message, fix
    if not model.unexpected:
        message += f". The trained weights are missing from the saved file: {_keys(model.missing, ())}"
        return message, "Check that the saved file holds the trained tensors, and correct the code that saves it"
    message += f". The saved keys do not match the model's, and were skipped: {_keys(model.missing, model.unexpected)}"
    return message, "Load the weights into the model that saved them, or rename the keys. Avoid strict=False"


def _shapes(load: FailedLoad) -> tuple[str, str]:
    first, saved = load.shapes[0], "training" if load.run else "the saved weights"
    shapes = f"{first.name} is {first.now} here, and {first.trained} in {saved}"
    if load.of_embedding:
        return (
            f"the embedding was resized for training to another vocabulary size: {shapes}",
            f"Load the run's tokenizer, and call model.resize_token_embeddings({first.trained[0]}) before loading",
        )
    if all("lora_" in each.name for each in load.shapes):
        return (
            f"the adapter has another rank or layer size than in training: {shapes}",
            "Use the base model and the adapter_config.json that the run saved, with the same r",
        )
    is_by_rows = all(each.now[1:] == each.trained[1:] and each.now and each.trained for each in load.shapes)
    if is_by_rows and len(load.shapes) <= _HEAD_TENSORS:
        return (
            f"the head has another number of labels than in training: {shapes}",
            f"Build the model with num_labels={first.trained[0]}",
        )
    return (
        f"{len(load.shapes):,} tensors have other shapes than in training: {shapes}",
        "Build the model from the base model and config that the run used",
    )


def _keys(missing: tuple[str, ...], unexpected: tuple[str, ...]) -> str:
    lists = {"missing keys": missing, "unexpected keys": unexpected}
    return "; ".join(f"{words} {some(names, 1)}" for words, names in lists.items() if names)
