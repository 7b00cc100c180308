"""Lists and logs the checks that are skipped when the ranks cannot vote at every step."""

from trainguard.checks.ranks.facts import ConfigMismatch, DoubleSplit, Drift, SharedBatch, Stall, UnguardedRanks
from trainguard.core.findings import skip
from trainguard.engine.errors import InternalError
from trainguard.engine.log import logger
from trainguard.engine.reporter import Reporter

_COMPARED = (ConfigMismatch, DoubleSplit, Drift, SharedBatch)


def without_side_group(reporter: Reporter, cause: str) -> None:
    known = len(reporter.report.skipped)
    reporter.skip("the ranks are not compared, because the gloo side group could not be created", *_COMPARED)
    if not reporter.rank and (len(reporter.report.skipped) > known or not reporter.wants(*_COMPARED)):
        logger.warning(
            "trainguard could not create its gloo side group (%s). Each rank still checks its batches and steps, but "
            "the ranks are not compared (%s), and an error stops one rank before the others. To fix this, set "
            "GLOO_SOCKET_IFNAME to a network interface that all nodes can reach.",
            " ".join(cause.split()),
            ", ".join(reporter.rules.readers(*_COMPARED)) or "those rules are off",
        )


def without_others(reporter: Reporter) -> None:
    reporter.skip("the guards of the other ranks did not all take part", *_COMPARED, Stall)


def with_unguarded_ranks(reporter: Reporter, rank: int, size: int) -> None:
    reporter.emit(UnguardedRanks(rank, size))
    without_others(reporter)
    skip(reporter.report, "batch", "the batches of the ranks that have no guard were not seen", incomplete=True)


def after_failure(reporter: Reporter, reason: str) -> None:
    without_others(reporter)
    reporter.emit(InternalError("ranks", f"{reason}, so each rank's guard continues alone"))
