"""Answering a job's requests through batches.

A turn does not wait for hours. At a request with no result yet it stops, as if cancelled, and is
resumed once the result is in. So tools work as ever, and a crash is nothing special.
"""

import asyncio
import hashlib
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from turnkeep.bulk.job import Job
from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.history import new_id
from turnkeep.core.plugins import RequestState
from turnkeep.core.services import BatchRequest, BatchService
from turnkeep.util.jsonio import Json, dumps

log = logging.getLogger("turnkeep.batches")

FIRST_POLL_SECONDS = 0.25
_MAX_POLL_SECONDS = 60.0
_MAX_FAILED_POLLS = 30
_MAX_SUBMISSIONS = 3
_CANCEL_SECONDS = 2.0


class Deferred(BaseException):
    """Ends a turn whose request is in a batch. As with a cancel, the turn keeps its prompt."""

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id


class Batcher:
    def __init__(self, service: BatchService, job: Job) -> None:
        self._service = service
        self._job = job
        self._draft: dict[str, BatchRequest] = {}
        self._draft_bytes = 0
        self._batches_of: dict[str, set[str]] = {}
        """For each request, the batches not yet fetched that may hold its result."""
        self._known: set[str] = set()
        self._own: set[str] = set()
        self._fetched: set[str] = set()
        self._awaited: set[str] = set()
        self._outcomes: dict[str, Json | ProviderError] = {}
        self._submissions: Counter[str] = Counter()

    async def recall(self) -> None:
        """Take up the batches of earlier runs, those whose ids were never learned included."""
        notes = self._job.notes
        settled = {each["of"]: each["batches"] for each in notes if "batches" in each}
        self._known.update(*settled.values())
        for plan in (each for each in notes if "requests" in each):
            if plan["id"] in settled:
                self._expect(plan["requests"], settled[plan["id"]])
            else:
                await self._settle(plan, await self._find(plan))

    def answer(self, session_key: str, state: RequestState) -> None:
        """Fill in the reply, or raise its error, or raise Deferred."""
        request_id = _identify(session_key, state)
        outcome = self._outcomes.get(request_id)
        if isinstance(outcome, dict):
            del self._outcomes[request_id]
            return self._service.accept(state, outcome)
        if outstanding := self._outstanding(request_id):
            self._awaited |= outstanding
            raise Deferred(request_id)
        tries = self._submissions[request_id]
        if tries >= _MAX_SUBMISSIONS or (tries and outcome and not outcome.retryable):
            raise outcome or ProtocolError("No batch gave a result for this request.")
        self._outcomes.pop(request_id, None)
        self._draft[request_id] = request = self._service.request(state)
        self._draft_bytes += len(request.body)
        raise Deferred(request_id)

    def is_due(self, request_id: str) -> bool:
        """Whether its turn is worth resuming."""
        return not self._outstanding(request_id)

    async def submit(self, *, only_if_full: bool = False) -> None:
        service = self._service
        is_full = len(self._draft) >= service.most_requests or (
            self._draft_bytes >= service.most_bytes
        )
        if is_full or not only_if_full:
            draft, self._draft, self._draft_bytes = self._draft, {}, 0
            for requests in _within_limits(draft, service):
                await self._submit(requests)

    async def wait(self) -> None:
        """Until one of the batches that turns wait for has ended."""
        pause, failures = FIRST_POLL_SECONDS, 0
        while self._awaited:
            try:
                if any([await self._fetch(batch_id) for batch_id in sorted(self._awaited)]):
                    return
                failures = 0
            except ProviderError as error:
                if not error.retryable or (failures := failures + 1) == _MAX_FAILED_POLLS:
                    raise
                log.warning("Cannot ask about the batch, and will try again. %s", error)
            await asyncio.sleep(pause)
            pause = min(_MAX_POLL_SECONDS, pause * 1.5)

    async def abandon(self) -> None:
        """Nobody could ever collect the results of a job with no name."""
        if not self._job.name and (running := self._own - self._fetched):
            with suppress(TimeoutError):
                async with asyncio.timeout(_CANCEL_SECONDS):
                    cancels = map(self._service.cancel, running)
                    await asyncio.gather(*cancels, return_exceptions=True)

    def _outstanding(self, request_id: str) -> set[str]:
        return self._batches_of.get(request_id, set()) - self._fetched

    async def _submit(self, requests: dict[str, BatchRequest]) -> None:
        # Noted first, since the process may die between the endpoint's yes and our next write.
        plan: Json = {"id": new_id(), "requests": list(requests), "time": time.time()}
        await self._job.note(**plan)
        self._submissions.update(requests.keys())
        try:
            batches = [await self._service.submit(requests)]
            self._own.update(batches)
        except ProviderError as error:
            is_refused, batches = error.status is not None and error.status < 500, []
            with suppress(ProviderError):
                batches = [] if is_refused else await self._find(plan)
            if not batches:
                # It may exist even so. Rather than risk paying twice, leave it to the next run.
                self._submissions.update(dict.fromkeys(requests, _MAX_SUBMISSIONS))
                self._outcomes |= dict.fromkeys(requests, error)
                if not is_refused:
                    return
        await self._settle(plan, batches)
        self._awaited.update(batches)

    async def _find(self, plan: Json) -> list[str]:
        """A wrong guess costs only a wait: results are matched by ids that no other job has."""
        alike = await self._service.find(len(plan["requests"]), plan["time"])
        return [batch_id for batch_id in alike if batch_id not in self._known]

    async def _settle(self, plan: Json, batches: list[str]) -> None:
        await self._job.note(of=plan["id"], batches=batches)
        self._expect(plan["requests"], batches)
        for batch_id in batches:
            log.info("Batch %s is under way, with %d requests.", batch_id, len(plan["requests"]))

    def _expect(self, request_ids: list[str], batches: list[str]) -> None:
        self._known.update(batches)
        for request_id in request_ids:
            self._batches_of.setdefault(request_id, set()).update(batches)

    async def _fetch(self, batch_id: str) -> bool:
        try:
            results = await self._service.results(batch_id)
        except ProviderError as error:
            if error.category != "not_found":
                raise
            log.warning("Batch %s is gone, so what it held is asked again.", batch_id)
            results = {}
        if results is None:
            return False
        for request_id, outcome in results.items():
            if request_id in self._batches_of and not isinstance(
                self._outcomes.get(request_id), dict
            ):
                self._outcomes[request_id] = outcome
        self._awaited.discard(batch_id)
        self._fetched.add(batch_id)
        return True


def _identify(session_key: str, state: RequestState) -> str:
    """From what is stored, not from the body, to which an extension may add something random."""
    history = state["history"]
    place = [session_key, history.reply and history.reply.id, history.setup]
    manner = [state["model"]["id"], [each["type"] for each in state["amendments"]]]
    return hashlib.sha256(dumps([place, manner])).hexdigest()[:32]


def _within_limits(
    draft: dict[str, BatchRequest], service: BatchService
) -> Iterator[dict[str, BatchRequest]]:
    batch: dict[str, BatchRequest] = {}
    size = 0
    for request_id, request in draft.items():
        size += len(request.body)
        if batch and (len(batch) == service.most_requests or size > service.most_bytes):
            yield batch
            batch, size = {}, len(request.body)
        batch[request_id] = request
    if batch:
        yield batch
