"""The figures of run.py's parts, as Markdown."""

from report import figure, table
from roster import CLIENTS
from startup import IMPORT
from workloads import WORKLOADS

WAYS = ("sync", "async")


def headline(parts):
    durable, plain = parts["on_sqlite"], parts["streaming"] | parts["crowd"]
    plain |= parts["children"]
    rows = [
        *([f"{_title(name)}, stored", *_ratios(each)] for name, each in durable.items()),
        *([_title(name), *_ratios(each)] for name, each in plain.items()),
        ["500 conversations: memory", *_ratios(plain["crowd"], "peak")],
    ]
    return table(["Best peer's CPU ÷ turnkeep's", "Sync", "Async", "Best peer"], rows)


def results(parts):
    plain = parts["streaming"] | parts["crowd"]
    sections = {
        "Peers that store every step": [
            _durable("SQLite", parts["on_sqlite"]),
            _durable("PostgreSQL", parts["on_postgres"]),
        ],
        "Killed just after a tool's effect": [_killed(parts["killed"])],
        "Peers that store nothing": [_by_client("CPU, ms", plain, "crowd", "peak")],
        "Sub-agents": [_by_client("CPU, ms", parts["children"], "children", "peak")],
        "Long sessions, and many": [_growth(parts["growth"])],
        "Start-up": [_starts(parts["starts"])],
    }
    return "\n\n".join(
        each for title, tables in sections.items() for each in (f"## {title}", *tables)
    )


def _title(name):
    return WORKLOADS[name].title


def _ratios(figures, what="cpu"):
    """Both of turnkeep's ways against the one best peer, sync or async."""
    ours, peers = {}, []
    for key, each in figures.items():
        if (client := CLIENTS[key]).role == "ours" and each.peak:
            ours[client.way] = getattr(each, what)
        elif client.role == "peer" and each.peak:
            peers.append((getattr(each, what), client.title))
    best, title = min(peers)
    return [*(f"{best / ours[way]:.1f}x" if way in ours else "-" for way in WAYS), title]


def _by_client(corner, figures, sized, *sizes):
    """`sizes` are the fields of the workload `sized` that get a column."""
    names = {"peak": "Peak memory, MiB", "disk": "Disk, MiB"}
    rows = [
        [
            f"{CLIENTS[key].title}, {CLIENTS[key].way}",
            *(_cpu(each[key]) if key in each else "-" for each in figures.values()),
            *(_size(figures[sized].get(key), size) for size in sizes),
        ]
        for key in next(iter(figures.values()))
    ]
    return table([corner, *map(_title, figures), *map(names.get, sizes)], rows)


def _size(each, what):
    return figure(getattr(each, what) / 2**20) if each and each.peak else "-"


def _cpu(each):
    return f"{'' if each.peak else 'over '}{figure(each.cpu * 1000)} {each.remark}".strip()


def _durable(store, figures):
    rows = _by_client(f"CPU on {store}, ms", figures, "rounds", "peak", "disk")
    ratios = ["{} sync, {} async".format(*_ratios(each)) for each in figures.values()]
    return f"{rows}\n| Best peer ÷ turnkeep | {' | '.join(ratios)} | | |"


def _killed(effects):
    rows = [[CLIENTS[key].title, str(count)] for key, count in effects.items()]
    return table(["After a new process has gone on", "Times that the effect happened"], rows)


def _growth(found):
    rows = [
        [title, f"{figure(over * 1000)} ÷ {figure(under * 1000)}", f"{over / under:.2f}x"]
        for title, over, under in found
    ]
    return table(["turnkeep against itself", "CPU, ms", "Ratio"], rows)


def _starts(seconds):
    rows = [
        [f"`{title}`", figure(each * 1000), f"{each / seconds[IMPORT]:.2f}x"]
        for title, each in seconds.items()
    ]
    return table(["Command", "CPU, ms", "÷ the SDK's import"], rows)
