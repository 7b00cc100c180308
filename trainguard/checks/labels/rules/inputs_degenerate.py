"""The inputs are identical, mostly copies of a few rows, wrongly scaled or not finite.

Why: pixels that are divided by 255 twice are all nearly black, and pixels that are never divided are a hundred times
larger than those the model was pretrained on. Identical inputs, as when truncation keeps only a shared instruction,
cannot explain different labels. In each case the model stays at chance. The rule reads the first 16 rows or more, from
at most 16 batches. Images count as rescaled twice if no channel spans 0.03, and as not rescaled if values exceed 50 and
all are above -10.

`check` also warns if a few rows make up 20% or more of at least 100 training rows, as after a faulty join or a
placeholder for failed downloads. Each of them must be 5% of the data, and the other rows must be varied: at least 50
different ones, which occur twice at most on average.

Example:
    processor(ToTensor()(image))   # both divide by 255

Fix:
    processor(ToTensor()(image), do_rescale=False)

Quiet for: a few dark images or silent clips; one row that is repeated with its label; data that is repeated as a whole,
or has few possible rows; copies of very short rows; large pixel values for a custom model, which may rescale them.
During training, NaN and infinite values are left to `nonfinite-update`.

Reports: https://github.com/huggingface/transformers/pull/25688
"""

from trainguard.checks.data.facts import Duplicates
from trainguard.checks.labels.facts import InputSignal
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", otherwise="fewer than 16 training rows have tokens, pixels or audio")

# After dividing by 255 twice, and then by a standard deviation of 0.2, a channel's full range is 0.02.
MIN_CHANNEL_RANGE = 0.03
# Normalised pixels lie within 3 of zero. Models that only subtract a mean take about -120 to 150.
MAX_PIXEL, MEAN_SUBTRACTED_PIXEL = 50, -10
MIN_ROWS, MIN_OTHER_ROWS, MAX_COPIES_OF_OTHERS = 100, 50, 2
MIN_SHARE_OF_ONE, MIN_SHARE_OF_ALL = 0.05, 0.2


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


def judge_duplicates(found: Duplicates, setup: Setup) -> Findings:
    if found.rows < MIN_ROWS:
        yield RULE.not_applicable(RULE.otherwise)
        return
    frequent = [(row, count) for row, count in found.common if count >= MIN_SHARE_OF_ONE * found.rows]
    copies, others = sum(count for _, count in frequent), found.distinct - len(frequent)
    is_varied = others >= MIN_OTHER_ROWS and found.rows - copies <= MAX_COPIES_OF_OTHERS * others
    if is_varied and copies >= MIN_SHARE_OF_ALL * found.rows:
        subject = "One row makes" if len(frequent) == 1 else f"{len(frequent)} rows make"
        yield RULE.warning(
            f"{subject} up {copies / found.rows:.0%} of the training data: row {frequent[0][0]} occurs "
            f"{frequent[0][1]:,} times in {found.rows:,} rows",
            fix="Remove the copies, and check the step that wrote the data for a faulty join or a placeholder row",
            rows=found.copies,
            evidence={"rows": found.rows, "distinct": found.distinct, "copies": copies},
        )
