"""Compares trainguard's settings between the ranks, before anything is decided by them."""

from trainguard.checks.ranks.facts import ConfigMismatch
from trainguard.distributed.checksums import text_digest
from trainguard.distributed.group import Ranks
from trainguard.distributed.invariants import config_mismatches
from trainguard.engine.reporter import Reporter


def compare_settings(reporter: Reporter, ranks: Ranks) -> None:
    """A collective. If any rank raises for an error then all do, since one alone would leave the others waiting."""
    settings = reporter.settings
    digest = text_digest((settings.on_error, sorted(settings.ignore), sorted(settings.severity.items())))
    highest, negated_lowest = ranks.vote([digest, -digest])
    if highest == -negated_lowest:
        return
    everyone = ranks.exchange((settings.on_error, settings.ignore, dict(settings.severity)))
    reporter.pending.raises = any(on_error == "raise" for on_error, _, _ in everyone)
    ignored_by_all = frozenset.intersection(*(ignore for _, ignore, _ in everyone))
    shown = {
        rank: {
            "trainguard's on_error": on_error,
            "trainguard's ignore": ", ".join(sorted(ignore - ignored_by_all)) or "nothing extra",
            "trainguard's severity": str(dict(sorted(severity.items()))),
        }
        for rank, (on_error, ignore, severity) in enumerate(everyone)
    }
    (negated_reporting_rank,) = ranks.vote([-ranks.rank if reporter.wants(ConfigMismatch) else -ranks.size])
    for fact in config_mismatches(shown) if negated_reporting_rank == -ranks.rank else ():
        reporter.emit(fact)
