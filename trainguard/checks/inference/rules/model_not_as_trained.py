"""The model that a script uses is not the one that the run trained.

Why: a base model without its adapter, a new random head or another checkpoint loads without an error, and the fine-tune
gets the blame. At a model's first call, trainguard compares 16 values of each tensor with the run's record. If they
agree and the model is made of library code, it also runs one recorded input. The outputs may differ by 0.001 of their
scale in float32, 0.2 in 16 bits and 0.5 if the model is quantized. A head or a LoRA that has never been loaded is found
without a record too. A load that raises is compared by the names and shapes of its tensors, and by the files in its
folder.

An earlier checkpoint that is loaded by its name is a note. It is a warning if its evaluation loss was twice the last
and 0.25 higher, or if it has no evaluation and is from the first quarter of the run. The base model is a note if its
prompts lack the training format and nothing is loaded from the run's folder. Under `trainguard run`, both are reported
when the program ends.

Example:
    model = AutoModelForCausalLM.from_pretrained(BASE)  # the adapter in out/ is never loaded

Fix: load the run's output folder, or add its adapter with `PeftModel.from_pretrained`.

Quiet for: a faithful merge, dtype or device; a base model or checkpoint that is called beside the trained model; a
checkpoint whose evaluation loss is no higher than the last one; an unrelated model; a load that is retried and works.
"""

from math import isinf

from trainguard.checks.inference.facts import Change, FailedLoad, MissingFiles, ModelInUse
from trainguard.checks.inference.rules import _loading
from trainguard.checks.inference.rules._format import lacking, start_parts
from trainguard.core.findings import Finding, Severity, Unknown
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import fields_of, some

RULE = Rule(__name__, __doc__, "warning", "note", commands=("inference",), once=True)

EARLY, WORSE, MIN_GAP = 4, 2, 0.25
_AS_SAVED = "Load the model with its saved config, without overriding these values"


def judge(model: ModelInUse, setup: Setup) -> Findings:
    if said := _base(model) or _weights(model):
        said = _loading.with_skipped_keys(model, *said)
    if said := said or _outputs(model):
        yield _finding(model, "note" if _is_for_another_task(model) else "warning", *said)
    elif model.steps:
        yield from _earlier_checkpoint(model, *model.steps)
    elif model.state == "unknown":
        yield Unknown(RULE.id, f"the weights were not compared, as {model.why_unknown}")
    elif model.state == "unrecorded":
        yield Unknown(
            RULE.id, f"the weights were not compared, as the run {model.run!r} kept no record of this checkpoint"
        )
    if names := model.label_names:
        yield RULE.warning(
            f"The label names are in another order than in training: id2label has {some(names.now, 6)}, and the run "
            f"had {some(names.trained, 6)}",
            fix="Load the model without id2label and label2id, so that the saved names are used",
            location=f"the label names in the model call at {model.location}",
        )


def judge_load(load: FailedLoad, setup: Setup) -> Findings:
    message, fix = _loading.mismatch(load)
    yield RULE.warning(f"Loading failed because {message}", fix=fix, location=f"the load at {load.location}")


def judge_files(files: MissingFiles, setup: Setup) -> Findings:
    message, fix = _loading.missing_files(files)
    yield RULE.warning(f"Loading failed because {message}", fix=fix, location=f"the load at {files.location}")


def _base(model: ModelInUse) -> tuple[str, str] | None:
    if model.state == "unknown" and model.has_blank_adapter:
        message = "The adapter is new and untrained, so the base model answers: all its lora_B weights are zero"
        return message, "Load the trained adapter with PeftModel.from_pretrained(base_model, FOLDER)"
    if model.state != "base":
        return None
    if model.is_from_its_folder and not model.fresh and not model.missing:
        message = f"The saved model has the base model's weights, and not those that the run {model.run!r} trained"
        return message, f"Save the trained model again; `trainguard verify {model.source}` shows what was lost"
    tuned = f"the fine-tuned model of the run {model.run!r}"
    if model.adapter == "disabled":
        message = f"The adapter is disabled, so the base model answers instead of {tuned}"
        return message, "Call the model outside disable_adapter(), or enable the adapter"
    if model.run_has_adapter:
        how = "The adapter is new and untrained" if model.adapter == "attached" else "The trained adapter is not loaded"
        message = f"{how}, so the base model answers instead of {tuned}"
        return message, f"Load the adapter: model = PeftModel.from_pretrained(base_model, {model.run!r})"
    message = f"This is the base model instead of {tuned}: its trained weights are not loaded"
    message += f", and the head ({some(model.fresh)}) is random" if model.fresh else ""
    if model.is_custom:
        return message, "Load the state dict that the run saved, with model.load_state_dict"
    loaded = f" instead of {model.source!r}" if model.source and model.source != model.run else ""
    return message, f"Load the model that the run saved, such as from_pretrained({model.run!r}){loaded}"


def _weights(model: ModelInUse) -> tuple[str, str] | None:
    if model.other_base:
        return (
            f"Wrong base model: the run {model.run!r} was trained on {model.run_base or 'other weights'}, and "
            f"{len(model.other_base):,} frozen tensors have other values here, such as {model.other_base[0]}",
            f"Load the adapter or the trained layers onto {model.run_base or 'the base model of the run'}",
        )
    if model.is_merged_too:
        message = "The adapter is applied twice: it is loaded onto a model into which it has already been merged"
        return message, "Use the merged model alone, or load the adapter onto the original base model"
    if model.fresh:
        return (
            f"The head is random and untrained: {some(model.fresh)} was never loaded, as it is missing from the saved "
            "model or was not saved",
            "Load the fine-tuned model with the class that trained it. If the head is a layer of your own, save it "
            "with the model and call load_state_dict; with PEFT, list it in modules_to_save",
        )
    if model.other_class and model.state == "trained":
        message = f"Wrong model class: the run {model.run!r} trained a {model.other_class}, and this is a {model.name}"
        return message, f"Load it as {model.other_class}, or with the Auto class or pipeline for that task"
    if model.is_superseded and model.state == "trained":
        message = (
            f"The weights in {model.run} are from an earlier run: a later one has ended there without saving over them"
        )
        return message, "Load the later run's checkpoint, and call trainer.save_model() at the end of training"
    if model.loaded_nothing and model.state == "unknown":
        return "The saved weights are not loaded", ""
    if not model.missed:
        return None
    counts = f"{len(model.missed):,} of {model.compared:,} trained tensors have other values, such as {model.missed[0]}"
    fix = f"Check what was saved with `trainguard verify {model.run}`, and that no key is missing when it is loaded"
    if model.state == "other":
        return f"The weights that the run {model.run!r} trained are not loaded, or were changed: {counts}", fix
    return f"Part of the weights that the run {model.run!r} trained are not loaded: {counts}", fix


def _outputs(model: ModelInUse) -> tuple[str, str] | None:
    if model.rescaled:
        return f"The adapter is scaled differently than in training: {_changes(model.rescaled)}", _AS_SAVED
    if model.distance is None or model.distance <= model.tolerance:
        return None
    by = (
        "cannot be matched with the recorded ones: their shape differs, or they hold NaN or infinity"
        if isinf(model.distance)
        else f"differ by {model.distance:.1%} of their size (root mean square)"
    )
    outputs = f"on an input recorded by the run {model.run!r}, its outputs {by}"
    if model.other_frozen:
        message = f"Frozen weights differ from training ({some(model.other_frozen)}): {outputs}"
        return message, (
            "Load the same base model as the run. If these weights are not in its checkpoint, they are random at each "
            "load: save the base model with save_pretrained before training, and train and load from that copy"
        )
    if model.settings:
        return f"The model's config differs from training ({_changes(model.settings)}): {outputs}", _AS_SAVED
    if model.is_quantised:
        return f"Quantization has changed the model's answers: {outputs}", "Use more bits, or load it unquantized"
    return (
        f"The model has the trained weights, but computes something else: {outputs}",
        f"Load it with the run's dtype and library versions; `trainguard verify {model.run}` checks the saved files",
    )


def _changes(changes: tuple[Change, ...]) -> str:
    return some([f"{each.name.partition('.')[2]} is {each.now!r}, and was {each.trained!r}" for each in changes])


def _earlier_checkpoint(model: ModelInUse, step: int, last: int) -> Findings:
    message = (
        f"The model is an earlier checkpoint: its weights are from step {step:,} of {last:,} of the run {model.run!r}"
    )
    is_much_worse = EARLY * step <= last
    if model.losses:
        own, final = model.losses
        if own <= final:
            return
        is_much_worse = own > max(WORSE * final, final + MIN_GAP)
        message += f", where the evaluation loss was {own:.3g}, against {final:.3g} at the end"
    fix = f"Load the final model or the last checkpoint of the run {model.run!r}, unless you chose this step"
    yield _finding(model, "warning" if is_much_worse or not model.is_named_checkpoint else "note", message, fix)


def _is_for_another_task(model: ModelInUse) -> bool:
    """A base model that gets prompts in another format is probably used for its own sake."""
    if (prompts := model.prompts) is None or prompts.trained is None or model.fresh or model.adapter != "none":
        return False
    parts = start_parts(prompts.trained, keeps_words=False)
    return all(set(lacking(parts, text)) - {prompts.trained.bos} for text in prompts.texts)


def _finding(model: ModelInUse, severity: Severity, message: str, fix: str) -> Finding:
    evidence = fields_of(model, "name", "run", "state")
    return RULE.finding(severity, message, fix=fix, location=model.location, evidence=evidence)
