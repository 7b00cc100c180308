"""The inputs have lost their signal.

Why: pixels that are divided by 255 twice are all nearly black, and pixels that are never divided are a hundred times
what the model was trained on. Rows that are all alike, as when a length limit keeps only a shared instruction, cannot
explain labels that differ. The model stays at chance.

Example:
    processor(ToTensor()(image))   # both divide by 255

Fix:
    processor(ToTensor()(image), do_rescale=False)

Quiet for: a few dark images or silent clips; one row that is repeated with its label; large pixel values for a model
of your own, which may rescale them. Live, values that are not finite are left to `nonfinite-update`.

Reports: https://github.com/huggingface/transformers/pull/25688
"""

from trainguard.checks.labels.facts import InputSignal
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")

# Divided by 255 twice, and then by a deviation of 0.2, the whole range of a colour is 0.02.
NARROW = 0.03
# Normalised pixels lie within 3 of zero. Models that only subtract a mean take about -120 to 150.
LARGE = 50


def judge(signal: InputSignal, setup: Setup) -> Findings:
    key, is_image = signal.key, signal.key.startswith("pixel")
    if signal.nonfinite:
        message, fix = f"{key} holds NaN or infinite values", "look for empty or silent rows that are normalised"
    elif signal.identical and (signal.labels_differ or (key != "input_ids" and signal.spread == 0)):
        message = f"{key} is identical in all of the first {signal.count} rows"
        message += ", whose labels differ" if signal.labels_differ else ", and constant"
        fix = "see that each row's own input is read" + (", and survives truncation" if key == "input_ids" else "")
    elif is_image and 0 < signal.spread < NARROW:
        message = (
            f"in {signal.count} images no colour varies by more than {signal.spread:.2g}: they were rescaled twice"
        )
        fix = "pass do_rescale=False for images that are already between 0 and 1"
    elif is_image and signal.high > LARGE and signal.low > -LARGE / 5 and setup.library_pass:
        message = f"{key} reaches {signal.high:.4g}, so the images were not rescaled from 0 to 255, or not normalised"
        fix = "pass the images through the model's image processor, with do_rescale=True"
    else:
        return
    evidence = {"column": key, "low": signal.low, "high": signal.high}
    yield RULE.warning(message, fix=fix, rows=signal.rows, location=key, evidence=evidence)
