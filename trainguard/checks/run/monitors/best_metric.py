"""Reads which metric selects the best checkpoint, and its values so far."""

from trainguard.checks.monitor import Monitor
from trainguard.checks.run.facts.evaluation import MetricChoice


class BestMetricMonitor(Monitor):
    facts = (MetricChoice,)

    def start(self) -> None:
        args = self.setup.args
        name = args.metric_for_best_model.removeprefix("eval_")
        pairs = [(entry.get("eval_loss"), entry.get(f"eval_{name}")) for entry in self.trainer.state.log_history]
        history = tuple(pair for pair in pairs if all(isinstance(value, int | float) for value in pair))
        self.emit(MetricChoice(name, bool(args.greater_is_better), history))

    preflight = saved = end = start
