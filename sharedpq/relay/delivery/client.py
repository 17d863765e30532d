"""Making one request of a destination: choosing a receiver, failing over, and learning from the reply."""

from collections.abc import Callable
from enum import Enum, auto

from sharedpq.base.tasks import monotonic
from sharedpq.contracts.destination import Cause, PartlySent, SendFailed, SendRefused
from sharedpq.format.block import Block, count_of
from sharedpq.node.requests import ReplyClass, RequestCounts
from sharedpq.relay.delivery.endpoints import EndpointState
from sharedpq.relay.delivery.health import Health
from sharedpq.relay.delivery.judge import Judge
from sharedpq.relay.delivery.preparing import Preparer
from sharedpq.relay.delivery.verdicts import Overloaded, Reply, blocked_target, failure_in, took_some

CLASSES = {Cause.BUSY: ReplyClass.BUSY, Cause.UNCLEAR: ReplyClass.ERROR, Cause.UNREACHED: ReplyClass.UNREACHED}


class Purpose(Enum):
    """Why a request is made, which decides what follows if a single event fails in it."""

    BATCH = auto()  # The event is set aside if the judge blames it.
    IN_PLACE = auto()  # It cannot be set aside, as when its sender waits. So the failure counts against the receiver.
    SET_ASIDE = auto()  # It is set aside already while others flow, so its failure says nothing new.
    LAST_TRY = auto()  # It is about to be given up, and is sent though the receiver's backoff has not passed.


class Client:
    def __init__(
        self,
        health: Health,
        judge: Judge,
        counts: RequestCounts,
        preparer: Preparer,
        on_change: Callable[[], None],
        while_down: Callable[[], None],
    ) -> None:
        """`while_down` is called at each reply that finds or leaves the destination down."""
        self._health, self._judge, self._on_change, self._while_down = health, judge, on_change, while_down
        self._counts, self._preparer = counts, preparer

    async def request(self, blocks: list[Block], purpose: Purpose, *, postpones: bool = False) -> tuple[Reply, bool]:
        """Try the usable receivers in turn until one judges the events. Return the reply, and whether it is blamed.

        A failure that is blamed on the request does not count against the receiver, unless another receiver then
        does better with the same request. Nor does a blocked index or tenant, if the caller `postpones` its events.
        """
        health, endpoints, began = self._health, self._health.endpoints, monotonic()
        tried: list[EndpointState] = []
        excused: list[tuple[EndpointState, float, SendFailed]] = []
        overloads: list[SendFailed] = []
        reply: Reply = SendFailed(
            health.last_error or "every receiver is failing", Cause.UNREACHED, spares_attempt=True
        )
        ignore_backoff, has_taken = purpose is Purpose.LAST_TRY, False
        while isinstance(reply, SendFailed) and (endpoint := endpoints.choose(tried, ignore_backoff=ignore_backoff)):
            tried.append(endpoint)
            started, reply = await self._exchange(endpoint, blocks)
            if health.endpoints is not endpoints:
                # The reply says nothing of the new receivers, and the request may not even suit their type.
                return (outdated() if isinstance(reply, SendFailed) else reply), False
            self._counts.note(_class_of(blocks, reply), monotonic() - started)
            has_taken = took_some(blocks, reply)
            if postpones and blocked_target(reply):
                self._note(endpoint, started, None, took_some=has_taken)
                health.ceiling.note_success()
                if has_taken:
                    self._judge.note_success(blocks)
                else:
                    self._judge.note_postponed()
                return reply, False
            if (
                (failure := failure_in(reply))
                and not endpoint.failures
                and self._blames(blocks, reply, failure, purpose)
            ):
                excused.append((endpoint, started, failure))
                self._note(endpoint, started, None, took_some=has_taken)
            elif failure and self._is_overload(failure, endpoint, started):
                overloads.append(failure)
                if has_taken:
                    health.note_success()
            else:
                self._note(endpoint, started, failure, took_some=has_taken)
        if failure_in(reply) is None:
            for endpoint, started, failure in excused:
                self._note(endpoint, started, failure, took_some=False)
        elif excused and isinstance(reply, SendFailed):
            reply = excused[-1][2]  # The last receiver may only have been out of reach.
        blamed = bool(excused) and failure_in(reply) is excused[-1][2]
        if overloads and failure_in(reply) is overloads[-1]:
            health.ceiling.note_overload(began)
            return _as_overload(reply, overloads[-1]), False
        if has_taken and not health.endpoints.all_failing:
            health.ceiling.note_success()
        self._teach_judge(blocks, reply, began, blamed=blamed)
        return reply, blamed

    def fail(self, reason: str) -> SendFailed:
        """Count a request that could not even be made as a failed one, so that it is reported and backs off."""
        failure = SendFailed(reason, Cause.UNREACHED, spares_attempt=True)
        if endpoint := self._health.endpoints.choose(()):
            self._note(endpoint, monotonic(), failure, took_some=False)
        return failure

    async def _exchange(self, endpoint: EndpointState, blocks: list[Block]) -> tuple[float, Reply]:
        started = endpoint.begin_request()
        self._on_change()
        try:
            await endpoint.receiver.send(await self._preparer.prepare(blocks, self._health.settings, self._health.name))
        except (SendFailed, SendRefused, PartlySent) as reply:
            _drop_frames(reply, failure_in(reply))
            return started, reply
        finally:
            endpoint.end_request(started)
        return started, None

    def _blames(self, blocks: list[Block], reply: Reply, failure: SendFailed, purpose: Purpose) -> bool:
        if count_of(blocks) == 1 and purpose is not Purpose.BATCH:
            return purpose is Purpose.SET_ASIDE and failure.cause is not Cause.UNREACHED and not failure.retry_after
        return self._judge.blames_request(blocks, failure, took_some=took_some(blocks, reply))

    def _is_overload(self, failure: SendFailed, endpoint: EndpointState, started: float) -> bool:
        """Whether the receiver only has too many requests at once. Fewer then mend that, with no backoff."""
        is_busy = failure.cause is Cause.BUSY and not failure.retry_after
        return is_busy and self._health.ceiling.was_above_one(started) and endpoint.serves_others(started)

    def _note(self, endpoint: EndpointState, started: float, failure: SendFailed | None, *, took_some: bool) -> None:
        health = self._health
        was_down = not health.takes_events
        if took_some:
            endpoint.note_progress()
            health.note_success()
        if failure:
            health.note_failure(endpoint, started, failure)
            self._on_change()
        else:
            health.note_answer(endpoint, started)
        if was_down or health.is_down:
            self._while_down()

    def _teach_judge(self, blocks: list[Block], reply: Reply, began: float, *, blamed: bool) -> None:
        if took_some(blocks, reply):
            self._judge.note_success(blocks)
        elif failure := failure_in(reply):
            self._judge.note_failure(blocks, failure, began, blamed=blamed)
        elif isinstance(reply, SendRefused) and reply.too_large:
            self._judge.note_too_large(blocks)


def _class_of(blocks: list[Block], reply: Reply) -> ReplyClass:
    if took_some(blocks, reply):
        return ReplyClass.PARTLY_TAKEN if reply else ReplyClass.TAKEN
    failure = failure_in(reply)
    return CLASSES[failure.cause] if failure else ReplyClass.REFUSED


def outdated() -> SendFailed:
    """Return the failure of a request that was made up before a reload. Its events go again, in a new one."""
    return SendFailed("the destination was changed during the request", Cause.UNREACHED, spares_attempt=True)


def _as_overload(reply: Reply, failure: SendFailed) -> Reply:
    overload = Overloaded(str(failure), Cause.BUSY, spares_attempt=True)
    return PartlySent(reply.refused, reply.unsent, overload) if isinstance(reply, PartlySent) else overload


def _drop_frames(*errors: BaseException | None) -> None:
    """A reply is passed on as a value. Its traceback would keep the formatted request alive, often in a cycle."""
    for error in filter(None, errors):
        error.__traceback__ = error.__context__ = error.__cause__ = None
