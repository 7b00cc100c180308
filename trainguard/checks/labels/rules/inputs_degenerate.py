"""The inputs are identical, wrongly scaled or not finite.

Why: pixels that are divided by 255 twice are all nearly black, and pixels that are never divided are a hundred times
larger than those the model was pretrained on. Identical inputs, as when truncation keeps only a shared instruction,
cannot explain different labels. In each case the model stays at chance. The rule reads the first 16 rows or more, from
at most 16 batches. Images count as rescaled twice if no channel spans 0.03, and as not rescaled if values exceed 50 and
all are above -10.

Example:
    processor(ToTensor()(image))   # both divide by 255

Fix:
    processor(ToTensor()(image), do_rescale=False)

Quiet for: a few dark images or silent clips; one row that is repeated with its label; large pixel values for a custom
model, which may rescale them. During training, NaN and infinite values are left to `nonfinite-update`.

Reports: https://github.com/huggingface/transformers/pull/25688
"""

from trainguard.checks.labels.facts import InputSignal
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", otherwise="there are fewer than 16 rows of tokens, pixels or audio")

# After dividing by 255 twice, and then by a standard deviation of 0.2, a channel's full range is 0.02.
MIN_CHANNEL_RANGE = 0.03
# Normalised pixels lie within 3 of zero. Models that only subtract a mean take about -120 to 150.
MAX_PIXEL, MEAN_SUBTRACTED_PIXEL = 50, -10


def judge(signal: InputSignal, setup: Setup) -> Findings:
    key, is_image = signal.key, signal.key.startswith("pixel")
    if signal.nonfinite:
        message = f"{key} contains NaN or infinite values"
        fix = "Remove blank images and silent clips, or add an epsilon where normalisation divides by their variance"
    elif signal.identical and (signal.labels_differ or (key != "input_ids" and signal.spread == 0)):
        message = f"The model cannot tell the rows apart: {key} is identical in all of the first {signal.count} rows"
        message += ", although their labels differ" if signal.labels_differ else ", and blank (constant)"
        fix = "Make the dataset load each row's input"
        fix += ", and raise max_length if truncation keeps only a shared prefix" if key == "input_ids" else ""
    elif is_image and 0 < signal.spread < MIN_CHANNEL_RANGE:
        message = (
            f"The images were rescaled twice, and are nearly black: in {signal.count} images, no colour channel varies "
            f"by more than {signal.spread:.2g}"
        )
        fix = "Pass do_rescale=False to the image processor for images that are already between 0 and 1"
    elif is_image and signal.high > MAX_PIXEL and signal.low > MEAN_SUBTRACTED_PIXEL and setup.library_pass:
        message = f"The images were not rescaled or not normalised: {key} reaches {signal.high:.4g} instead of about 1"
        fix = "Pass the images through the model's image processor, with do_rescale=True"
    else:
        return
    evidence = {"column": key, "low": signal.low, "high": signal.high}
    yield RULE.warning(message, fix=fix, rows=signal.rows, location=key, evidence=evidence)
