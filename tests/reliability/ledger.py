"""What the state machine checks. It knows only what crossed the wire, and the public history."""

import re
from collections import defaultdict

_SIGNED = ("thinking", "reasoning")


class Ledger:
    def __init__(self, world, tally):
        self.stored = []
        self.approved = set()
        self.asked_at = 0
        """When the latest prompt was sent, whatever became of it."""
        self._spent = {}
        self._world, self._tally = world, tally
        self._requests = {}
        self._causes = []
        self._runs, self._new_runs = set(), []

    def note(self, cause, when=None):
        """Something that promise 2 lists as a reason for which the prefix may change."""
        self._causes.append((when or next(self._world.clock), cause))

    def ran(self, n, needs_approval=False):
        self._new_runs.append((n, not needs_approval or n in self.approved))

    def check(self, session):
        world = self._world
        assert not world.refusals, world.refusals
        for number in world.summaries:
            self.note("compaction", number)
        for number, fault in world.faults:
            self._tally[f"fault: {fault}"] += 1
            if fault in ("400", "too_long"):
                self.note("recovery", number)
        self._tally.update({"requests": len(world.sent), "summaries": len(world.summaries)})
        self._tally["requests to openai"] += sum(s.target.profile == "openai" for s in world.sent)
        self._requests |= {sent.number: sent for sent in world.sent}

        before, self.stored = self.stored, session.native_messages
        replies = self._check_history(before)
        for sent in list(world.sent):
            earlier = [each for each in replies if each[0].number < sent.number]
            if sent.is_paused and self._had("server tools"):
                self.note("server tools", sent.number + 0.5)  # A change waits for the open call.
            self._check_append_only(sent, [request for request, _ in earlier])
            self._check_nothing_withheld(sent, earlier)
        self._check_runs()

    def check_spend(self, agent, session):
        """No total of the store, or of the session, is less than it ever was."""
        usages = {("model", row.key): row.usage for row in agent.usage("model")}
        usages["session", session.id] = session.usage
        spent = {
            (*key, name): getattr(usage, name) or 0
            for key, usage in usages.items()
            for name in ("input_tokens", "output_tokens", "cost")
        }
        for key, before in self._spent.items():
            if key[0] == "model" or key in spent:
                assert spent.get(key, 0) >= before - 1e-9, key
                self._tally["totals that grew"] += spent.get(key, 0) > before + 1e-9
        self._spent = spent

    def check_limit(self, began, max_rounds, max_cost):
        """No round of the turn began once those before it had reached a limit."""
        costs = [
            message["_metadata"]["usage"]["cost"]
            for message in self.stored
            if message["role"] == "assistant"
            and int(message["_metadata"]["response"]["id"]) > began
        ]
        assert len(costs) <= max_rounds and sum(costs[:-1]) < max_cost, costs
        self._tally["limits reached"] += len(costs) == max_rounds or sum(costs) >= max_cost

    def check_resumed(self, reply):
        """Each reply names its request, and so shows whether it is older than the prompt."""
        said = [reply.text, reply.reasoning, str(reply.output)]
        numbers = re.findall(r'(?:"value": |value=|Thought )(\d+)', " ".join(said))
        assert all(int(number) > self.asked_at for number in numbers), (said, self.asked_at)
        self._tally["resumed answers"] += bool(numbers)

    def check_steering(self, session, steered, is_cut_short):
        """Words that were accepted are stored once. Only a turn cut short leaves them waiting."""
        if not steered:
            return
        stored = [m["content"] for m in session.messages if m["metadata"].get("steering")]
        waiting = session.undelivered
        for words in steered:
            assert [*stored, *waiting].count(words) == 1, (words, stored, waiting)
            # A summary may have taken their place.
            is_sent = self._world.summaries or words in str(self._world.sent[-1].blocks)
            assert is_cut_short or (is_sent and words in stored), words
            self._tally["steering delivered" if words in stored else "steering kept"] += 1

    def check_follower(self, followed, read):
        """It was told what the first reader was, each piece once."""
        assert _gist(followed) == _gist(read), (followed, read)
        self._tally["followers compared"] += 1

    def _check_history(self, before):
        """Promises 1 and 4: each reply is stored as it came, only if it was whole, and for good."""
        replies = [
            (self._requests[int(message["_metadata"]["response"]["id"])], message)
            for message in self.stored
            if message["role"] == "assistant"
        ]
        kept = [message for message in before if message["role"] == "assistant"]
        assert [message for _, message in replies[: len(kept)]] == kept
        for request, message in replies[len(kept) :]:
            assert request.move.fault is None
            assert len(message["content"]) == len(request.reply)
            for stored, given in zip(message["content"], request.reply, strict=True):
                # The server fills in a signature, and broken arguments are kept beside the block.
                later = {k for k in ("signature", "input") if not isinstance(given.get(k), dict)}
                assert all(stored[key] == given[key] for key in given.keys() - later)
        return replies

    def _check_append_only(self, sent, earlier):
        """Promise 2. If nothing but switches has happened, coming back must lose nothing either."""
        if not self._causes_since(0, sent):
            earlier = [each for each in earlier if each.target == sent.target]
        if not earlier or (last := earlier[-1]).target != sent.target:
            return
        if not self._causes_since(last.number, sent):
            self._tally["prefixes compared"] += 1
            assert sent.blocks[: len(last.blocks)] == last.blocks
            assert sent.setup == last.setup, (last.setup, sent.setup)

    def _check_nothing_withheld(self, sent, earlier):
        on_the_wire = [block for _, block in sent.blocks if block["type"] in _SIGNED]
        for request, message in earlier:
            if request.target.signer != sent.target.signer or request.move.kind == "refusal":
                continue
            # A model that replaces its setup signs over a prefix that no other model is sent.
            is_foreign = request.target.appends != sent.target.appends
            if self._causes_since(request.number, sent) or (is_foreign and self._had("setup")):
                continue
            for block in message["content"]:
                # The Responses API refuses reasoning that nothing follows.
                is_alone = block["type"] == "reasoning" and block is message["content"][-1]
                if block["type"] in _SIGNED and not is_alone:
                    self._tally["signed blocks found"] += 1
                    assert block in on_the_wire

    def _check_runs(self):
        """Promise 4: once at most, never from a reply that was cut off, never without a yes."""
        new, self._new_runs = self._new_runs, []
        for n, was_allowed in new:
            move = self._requests[int(n.partition(".")[0])].move
            assert was_allowed and n not in self._runs
            assert move.fault is None and move.kind not in ("max_tokens", "refusal")
            self._runs.add(n)
            self._tally.update({"tool runs": 1, "tool runs in sub-agents": n.count(".") - 1})

    def _had(self, wanted):
        return any(cause == wanted for _, cause in self._causes)

    def _causes_since(self, number, sent):
        return [
            cause
            for when, cause in self._causes
            if number < when < sent.number and not (cause == "setup" and sent.target.appends)
        ]


def _gist(events):
    """The text that stands in each round, the calls and their results, and how it ended."""
    texts, calls = defaultdict(str), []
    for event in events:
        if event.type == "text":
            texts[event.round] += event.text
        elif event.type == "discard":
            texts.pop(event.round, None)
        elif event.type in ("tool_call", "tool_result"):
            calls.append((event.round, event.type, event.call_id))
    return texts, sorted(calls), events[-1].reply.stop_reason
