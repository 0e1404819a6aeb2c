from collections import Counter
from itertools import count

import pytest
from reliability.machine import Machine, explore
from reliability.world import TARGETS, Move, World


def test_promises_hold_after_any_sequence_of_turns_faults_and_changes(store):
    tally = explore(store, sessions=25)

    # A run in which these never came up would have shown nothing.
    checked = ("prefixes compared", "signed blocks found", "tool runs", "fault: cancel")
    checked += ("fault: scrambled", "totals that grew", "limits reached", "resumed answers")
    checked += ("requests to openai", "steering delivered", "followers compared")
    checked += ("tools changed in mid-turn", "tool runs in sub-agents")
    assert all(tally[name] for name in checked), tally


@pytest.mark.parametrize("lasts", [False, True], ids=["once", "from then on"])
@pytest.mark.parametrize("on_resume", [False, True], ids=["prompt", "resume"])
def test_promises_hold_whichever_commit_of_a_turn_fails(store, on_resume, lasts):
    rounds, tally = [Move(calls=("plain", "failing")), Move(calls=("plain",))], Counter()
    with World() as world:
        for at in count():
            machine = Machine(world, store, None, tally)
            machine.first_prompt(TARGETS[0], [Move(calls=("guarded",) * on_resume)])
            machine.spend_never_falls()
            machine.fail_a_commit(rounds, "send", (at, lasts), on_resume, restarts=at % 2)
            machine.prompt(rounds, "send")
            machine.spend_never_falls()
            machine.teardown()
            if not tally[f"fault: commit {at}"]:
                break

    assert at > 5
