"""In preflight, calls each reward function on test completions."""

from trainguard.checks.monitor import Monitor
from trainguard.checks.rewards.facts import RewardFailure
from trainguard.checks.rewards.readers.reward_trial import try_reward
from trainguard.isolation.dry_run import Unavailable


class RewardCallMonitor(Monitor):
    facts = (RewardFailure,)

    def prepare(self) -> None:
        if self.live:  # The runtime diagnoses every exception of a step.
            self.reporter.checked(RewardFailure)

    def preflight(self) -> None:
        for index, name in enumerate(self.trainer.reward_func_names):
            try:
                if failure := try_reward(self.trainer, index, self.setup):
                    self.emit(failure, "train")
                self.reporter.checked(RewardFailure)
            except Unavailable as reason:
                self.skip(f"{name} could not be called, because {reason}", RewardFailure)
