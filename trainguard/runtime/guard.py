"""The guard of one model, whatever loop trains it: admits batches, and watches their passes through the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

from torch import nn

from trainguard.batches.input_cloner import InputCloner
from trainguard.batches.loader_tap import Delivery
from trainguard.compat import models
from trainguard.distributed.consistency import ConsistencyVote
from trainguard.engine.contracts import is_fatal, unplaced_findings
from trainguard.engine.errors import internal_error
from trainguard.engine.reporter import Reporter
from trainguard.engine.rule_set import RuleSet
from trainguard.facts.batch import Alias, Batch, is_ids_key
from trainguard.facts.forward import Crash, IllegalView, IndexOutOfRange
from trainguard.facts.layout import DeclaredShape, LinearCall
from trainguard.facts.moments import AtBatch
from trainguard.findings import Skipped, TrainGuardError
from trainguard.inspection.batch import batch_facts
from trainguard.inspection.setup import module_paths
from trainguard.inspection.source import describe
from trainguard.layout._listener import listen, listening, stop_listening
from trainguard.monitors import Monitors
from trainguard.monitors.model_probes import Probing
from trainguard.probes.traced_pass import Rehearsal
from trainguard.tracing.attention import AttentionWatch
from trainguard.tracing.bounds import IndexBounds
from trainguard.tracing.forward import ForwardTrace
from trainguard.tracing.kernel_errors import kernel_fault
from trainguard.tracing.views import is_view_error, untraced_view


@dataclass(slots=True)
class Ticket:
    """A batch that was admitted, and the questions that its pass has to answer."""

    inputs: Any
    batch: Batch
    candidates: list[IndexOutOfRange] = field(default_factory=list)
    traced: bool = False


class Guard:
    def __init__(self, judge: RuleSet, ledger: Reporter, rehearsal: Rehearsal, *, live: bool = True) -> None:
        self.judge, self.ledger = judge, ledger
        self.step: int | None = None
        self.split: str | None = None
        self.rehearsal = rehearsal
        self._paths = module_paths(rehearsal.model)
        self.limits = IndexBounds(judge.setup)
        self._attention = AttentionWatch(rehearsal.model, ledger.report.coverage, self._trace)
        self._shield = InputCloner(judge.setup.custom_loss, self.feed) if judge.setup.custom_loss else None
        self._probing = Probing(rehearsal, judge)
        self.observers = Monitors(self)
        self.live = live
        self.traceable = False
        """Whether the real pass can be traced and hooked."""
        self._has_fast_path = models.has_inference_fast_path(rehearsal.model)
        self._handles: list[Any] = []
        self._tickets: dict[int, Ticket] = {}
        self._ticket: Ticket | None = None
        self._inquiry: ForwardTrace | None = None
        self._tense = False
        """Some rank has an open question about these batches, so all vote again after each forward pass."""
        self.poll = ConsistencyVote(self) if live and ledger.ranks.size > 1 else None

    @property
    def in_pass(self) -> bool:
        """Between `begin` and `end`. At any other time, a call of the model is a probe's."""
        return self._ticket is not None

    def feed(self, fact: Any) -> None:
        self.ledger.add(self.judge(fact), self.step, self.split)

    def skip(self, reason: str, *fact_types: type) -> None:
        for rule in self.judge.readers(*fact_types):
            self.ledger.skip(Skipped(rule, reason))

    @contextmanager
    def contained(self, part: str) -> Iterator[None]:
        try:
            yield
        except TrainGuardError:
            raise
        except Exception as error:
            self.feed(internal_error(part, error))

    def install(self, model: nn.Module) -> None:
        """Hook the model, given as the loop calls it, with all its wrappers."""
        self.unhook()
        self.traceable = not (models.is_compiled(model) or models.runs_in_threads(model))
        if not self.traceable:
            reason = (
                "the model is compiled or replicated in threads, so each new batch layout is verified once, eagerly"
            )
            self.skip(reason, IllegalView)
        elif self.judge.wants(IllegalView):
            self._attention.install()
        if self._shield is not None:
            # Loss code may call the model that it is given or the one inside it; a compiled one has no eager inside.
            for module in {model, models.unwrapped(model)} if self.traceable else {model}:
                self._handles += self._shield.hook(module)

    def remove(self) -> None:
        self.observers.close()
        self.unhook()

    def unhook(self) -> None:
        stop_listening(self._hear)
        self._attention.remove()
        self._tickets.clear()
        while self._handles:
            self._handles.pop().remove()

    def admit(self, deliveries: list[Delivery]) -> None:
        """Judge the batches of one optimizer step, or one evaluation batch. A collective; see `Reporter.settle`."""
        self._tickets.clear()
        if self._has_fast_path and self.traceable and self.judge.wants(IllegalView):
            (self._attention.install if self.split == "train" else self._attention.remove)()
        failure, tense = None, False
        for delivery in deliveries:
            failure = failure or delivery.error
            try:
                ticket = self._tickets[id(delivery.batch)] = self.examine(delivery)
                tense |= ticket.traced
            except Exception as error:
                self.feed(internal_error("batch", error))
        first = next((ticket.batch for ticket in self._tickets.values()), None)
        slots = () if self.poll is None else self.poll.digests(first)
        voted, *outcome = self.ledger.settle(tense, *slots, cause=failure)
        self._tense = bool(voted)
        if self.poll is not None:
            self.poll.count(outcome)
        if failure is not None:
            raise failure
        if self._tense and self.ledger.ranks.size > 1 and any(delivery.regrouped for delivery in deliveries):
            self._learn_rows(deliveries)

    def _learn_rows(self, deliveries: list[Delivery]) -> None:
        """Where rank 0 loads for all, only it knows the rows that a finding would name."""
        ranks = self.ledger.ranks
        shares = [[delivery.rows_of(rank, ranks.size) for delivery in deliveries] for rank in range(ranks.size)]
        for delivery, rows in zip(
            deliveries, ranks.exchange(shares if ranks.rank == 0 else None)[0][ranks.rank], strict=True
        ):
            if ticket := self._tickets.get(id(delivery.batch)):
                ticket.batch.rows = rows

    def examine(self, delivery: Delivery) -> Ticket:
        parcels = delivery.parcels
        facts = [fact for parcel in parcels for fact in parcel.facts]
        for fact in facts:
            self.feed(fact)
        if delivery.error is not None:
            return Ticket(None, Batch({}, {}))
        if len(parcels) == 1 and not (delivery.regrouped and self.ledger.ranks.size > 1):
            batch = batch_facts(parcels[0].batch, parcels[0].columns, parcels[0].rows, parcels[0].offsets)
        else:
            batch = batch_facts(delivery.batch, rows=delivery.rows_of(0, self.ledger.ranks.size))
        ticket = Ticket(delivery.batch, batch)
        self._count(batch, delivery.batch)
        if self.judge.wants(AtBatch):
            self.feed(AtBatch(batch.values or delivery.batch, self.step, self.split, batch.rows))
        if not batch.columns:
            self.skip("the batch is no mapping of tensors", Batch, IndexOutOfRange, Alias)
        elif not any(isinstance(fact, Alias) and fact.outcome in ("rewritten", "untraced") for fact in facts):
            self.feed(batch)
            self._question(ticket)
            if not self._probing.done and self.split == "train":
                self._probe(ticket)
        if self.split == "train" and batch.columns and not self.ledger.has_fatal_finding:
            self.observers.send("batch", ticket.inputs, batch)
        return ticket

    def _probe(self, ticket: Ticket) -> None:
        if self.ledger.has_fatal_finding or any(
            candidate.kind in ("token", "token type") for candidate in ticket.candidates
        ):
            return
        with self.contained("layout"), listening(partial(is_fatal, self.judge)):
            for fact in self._probing.run(ticket.batch):
                self.feed(fact)

    def begin(self, inputs: Any) -> None:
        """The batch is about to go through the model and the loss."""
        listen(self._hear)
        try:
            ticket = self._tickets.pop(id(inputs), None) or self._stand_in(inputs)
            self._ticket, self._attention.active = ticket, True
            if self._shield is not None:
                self._shield.begin(inputs, ticket.batch.rows)
            if self.split == "train":
                self.observers.send("forward", ticket.batch)
            if ticket.traced:
                self._trace()
        except Exception as error:
            self.feed(internal_error("batch", error))

    def end(self) -> None:
        """The loss is computed, and nothing has been done with it yet."""
        if self._ticket is None or self.split != "train":
            stop_listening(self._hear)  # A training step comes here a second time, after its backward pass.
        if self._ticket is None:
            return
        inquiry = self._leave()
        if self._shield is not None:
            self._shield.end()
        if inquiry is not None:
            with self.contained("batch"):
                inquiry.conclude()
                self._attention.learn(inquiry.views, self._paths)
        self._decide(together=self._tense)

    def abort(self) -> None:
        """The pass ended in a way that cannot be seen, so nothing is concluded from it."""
        stop_listening(self._hear)
        self._leave()
        if self._shield is not None:
            self._shield.end(report=False)

    def backward(self, original: Callable[..., Any], loss: Any, **kwargs: Any) -> Any:
        """Stands in for the accelerator's `backward`."""
        self.end()
        self.observers.send("loss", loss)
        if self.ledger.has_fatal_finding:
            self.ledger.abandon(None)  # After the reduction, the other ranks could update without this one.
        result = original(loss, **kwargs)
        self.observers.send("after_backward")
        return result

    def before_update(self) -> None:
        """The last moment at which raising keeps the weights as they are."""
        self.observers.send("before_update")
        self._decide(together=False)

    def _decide(self, *, together: bool) -> None:
        if together if self.ledger.ranks.size > 1 else self.ledger.has_new_findings:
            self.ledger.settle()
        elif self.ledger.has_fatal_finding:
            self.ledger.abandon(None)

    def fail(self, error: BaseException) -> None:
        """The step raised. Raises the diagnosis if there is one, and else leaves the exception to the caller."""
        ticket, inquiry = self._ticket, self._inquiry
        self.abort()
        if isinstance(error, TrainGuardError):
            self._adopt(error)
            return
        if not isinstance(error, Exception) or models.is_out_of_memory(error):
            return
        with self.contained("batch"):
            if not (self.ledger.has_fatal_finding or is_view_error(error)) and (fault := kernel_fault(error)):
                self.feed(fault)
            elif inquiry is not None:
                inquiry.explain(error)
            elif is_view_error(error):
                self._explain_view(error, ticket)
            elif ticket is not None and not self.ledger.has_fatal_finding:
                self.feed(Crash(describe(error), ticket.batch))
        self.ledger.abandon(error)

    def _hear(self, fact: Any) -> bool:
        """Whether a contract is to raise for its fact. If it does, the findings arrive through `fail`."""
        if not (fatal := is_fatal(self.judge, fact)):
            self.feed(fact)
        return fatal

    def _adopt(self, error: TrainGuardError) -> None:
        if findings := unplaced_findings(self.judge, error):
            self.ledger.add(findings, self.step, self.split)
            try:
                self.ledger.abandon(error.__cause__)
            except TrainGuardError as placed:
                raise placed.with_traceback(error.__traceback__) from error.__cause__

    def _question(self, ticket: Ticket) -> None:
        new = self.limits.is_new_layout(ticket.batch)
        if self.judge.wants(IndexOutOfRange):
            ticket.candidates = self.limits.candidates(ticket.batch)
        if ticket.candidates or (new and self.judge.readers(IndexOutOfRange, IllegalView, LinearCall, DeclaredShape)):
            if self.traceable and (self.split == "train" or not self._has_fast_path):
                ticket.traced = True
            else:
                self._rehearse(ticket, self._clamp_overrun)

    def _stand_in(self, inputs: Any) -> Ticket:
        """For inputs that are not a batch as the loader gave it."""
        ticket = Ticket(inputs, batch_facts(inputs))
        if ticket.batch.columns:
            self._question(ticket)
        return ticket

    def _count(self, batch: Batch, inputs: Any) -> None:
        coverage = self.ledger.report.coverage
        coverage.batches += 1
        size = len(inputs) if isinstance(inputs, list) else 0
        for key, column in batch.columns.items():
            size = size or (column.shape[0] if column.shape else 0)
            if is_ids_key(key):
                coverage.tokens += prod(column.shape)
        coverage.rows += len(batch.rows) or size

    def _trace(self) -> None:
        if self._inquiry is None and (ticket := self._ticket) is not None:
            self._inquiry = ForwardTrace(self.limits, self._paths, ticket.batch, ticket.candidates, self._stop_if_fatal)
            self._inquiry.start()

    def _leave(self) -> ForwardTrace | None:
        inquiry, self._inquiry, self._ticket, self._attention.active = self._inquiry, None, None, False
        if inquiry is not None:
            inquiry.stop()
        return inquiry

    def _stop_if_fatal(self, fact: Any) -> bool:
        self.feed(fact)
        if (
            self.ledger.has_fatal_finding
            and self._inquiry is not None
            and not (self._tense and self.ledger.ranks.size > 1)
        ):
            self.ledger.abandon(None)
        return self.ledger.has_fatal_finding

    def _clamp_overrun(self, fact: Any) -> bool:
        self.feed(fact)
        return isinstance(fact, IndexOutOfRange)

    def _rehearse(self, ticket: Ticket, emit: Callable[[Any], bool]) -> None:
        def new_inquiry() -> ForwardTrace:
            return ForwardTrace(self.limits, self._paths, ticket.batch, ticket.candidates, emit)

        shield = self._shield and InputCloner(self.judge.setup.custom_loss, emit)
        heard: list[Any] = []

        def hear(fact: Any) -> bool:
            heard.append(fact)
            return is_fatal(self.judge, fact)

        with listening(hear):
            inquiry, reason = self.rehearsal.run(ticket.inputs, new_inquiry, shield)
        for fact in dict.fromkeys(heard):
            emit(fact)
        if reason is None:
            self._attention.learn(inquiry.views, self._paths)
        else:
            self.skip(reason, IllegalView)

    def _explain_view(self, error: Exception, ticket: Ticket | None) -> None:
        facts: list[Any] = []

        def collect(fact: Any) -> bool:
            facts.append(fact)
            return False

        if ticket is not None:
            self._rehearse(ticket, collect)
        self.feed(next((fact for fact in facts if isinstance(fact, IllegalView)), untraced_view(error)))
