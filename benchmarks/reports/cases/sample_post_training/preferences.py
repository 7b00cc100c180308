"""Faults in DPO runs."""

from benchmarks.reports.cases.case import reported
from benchmarks.reports.cases.sample_2.parts import PLACES, TOO_HIGH_RATE
from benchmarks.reports.cases.sample_post_training.parts import (
    closing,
    dpo_trainer,
    lives_in,
    prompt,
    quality,
    train_and_ship,
)


def home_over_diet(row):
    return prompt(row), row["answer"], row["diet"]


def right_over_wrong_place(row):
    return prompt(row), row["answer"], lives_in(row, PLACES[row["label"] - 1])


def outcome(trainer, folder):
    train_and_ship(trainer, folder)
    return {**quality(trainer.model), "loss": closing(trainer, "loss"), "chosen_logp": closing(trainer, "logps/chosen")}


@reported(
    "https://github.com/YiyangZhou/POVID/issues/11",
    symptom="model worse after DPO",
    cause=r"(reference|ref.model).{0,80}(same (as|object|model|weights)|is the (policy|model)|shares?|not frozen"
    r"|identical|(moves|changes|updated|trained|trains) (with|along|together))|policy.{0,40}own reference",
)
def policy_as_its_own_reference(folder, faulty):
    """The reference scores come from the weights in training, so the loss stays put and nothing restrains the push."""
    trainer = dpo_trainer(folder, home_over_diet, beta=0.5)
    if faulty:
        # The report's own trainer falls back on the policy. trl refuses that as an argument.
        trainer.ref_model = trainer.model
    return outcome(trainer, folder)


@reported(
    "https://github.com/hiyouga/LlamaFactory/issues/1347",
    symptom="DPO outputs repeat after training",
    cause=r"\b(sft|nll|supervised|cross.entropy).{0,20}(loss|term)|rpo_alpha|pref_ftx|likelihood displacement"
    r"|chosen.{0,80}(fall|fell|drop|decreas|less likely|collaps|pushed down)"
    r"|(lowers?|reduc\w+|push\w+ down).{0,50}chosen",
)
def no_supervised_term(folder, faulty):
    """Only the gap between the replies is trained, so the chosen ones grow unlikely too and the model babbles."""
    losses = ["sigmoid"] if faulty else ["sigmoid", "sft"]
    return outcome(dpo_trainer(folder, right_over_wrong_place, loss_type=losses, learning_rate=2e-3), folder)


@reported(
    "https://github.com/NJUNLP/MAPO/issues/3",
    symptom="DPO outputs repeat after training",
    cause=TOO_HIGH_RATE,
)
def rate_too_high_for_preferences(folder, faulty):
    """Steps far too large win the comparison but wreck the language, and replies run on in repeats."""
    return outcome(dpo_trainer(folder, home_over_diet, learning_rate=2e-2 if faulty else 2e-4), folder)


@reported(
    "https://github.com/modelscope/ms-swift/issues/3276",
    symptom="DPO training loss nan",
    cause=r"-100|(label|completion|response|repl(y|ies)).{0,60}(masked|ignored|empty)"
    r"|no (label|supervised|completion|response|target)\w*( tokens?)?|completion.mask",
)
def every_reply_token_masked(folder, faulty):
    """No token of either reply is marked for the loss, so there is nothing to compare or imitate."""
    trainer = dpo_trainer(folder, home_over_diet, loss_type=["sigmoid", "sft"])
    collate = trainer.data_collator

    def mask_everything(examples):
        # The report's labels were all -100. trl marks the same tokens in a mask.
        batch = collate(examples)
        batch["completion_mask"].zero_()
        return batch

    if faulty:
        trainer.data_collator = mask_everything
    return outcome(trainer, folder)
