from reliability.machine import explore


def test_promises_hold_after_any_sequence_of_turns_faults_and_changes(store):
    tally = explore(store, sessions=25)

    # A run in which these never came up would have shown nothing.
    checked = ("prefixes compared", "signed blocks found", "tool runs", "fault: cancel")
    checked += ("fault: scrambled",)
    assert all(tally[name] for name in checked), tally
