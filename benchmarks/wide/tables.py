"""The figures as Markdown. They are by case, store and interface, each a usual and a large Cost."""

import os

import report
from report import figure
from wide.cases import CASES

STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}


def growth(costs, what="cpu"):
    usual, large = (getattr(cost, what) * 1000 for cost in costs)
    return f"{figure(usual)} → {figure(large)} ({large / usual:.1f}x)"


def memory(usual, large):
    """Under a mebibyte, the noise is too large for a ratio."""
    ratio = f" ({large / usual:.0f}x)" if usual >= 1 else ""
    return f"{figure(usual)} → {figure(large)}{ratio}"


def page(figures):
    names, stores, interfaces = (list(dict.fromkeys(each)) for each in zip(*figures, strict=True))

    def table(corner, columns):
        rows = [[_title(name), *(cell(name) for cell in columns.values())] for name in names]
        return report.table([corner, *columns], rows)

    def time(store, interface, what="cpu"):
        return lambda name: growth(c, what) if (c := figures.get((name, store, interface))) else "-"

    def highest_memory(interface):
        def cell(name):
            found = [c for store in stores if (c := figures.get((name, store, interface)))]
            sizes = [max(cost.memory for cost in each) for each in zip(*found, strict=True)]
            return memory(*sizes) if found else "-"

        return cell

    tables = []
    for store in stores:
        columns = {i: time(store, i) for i in interfaces if (store, i) != ("postgres", "gateway")}
        if store == "postgres" and "sync" in interfaces:
            columns["sync, elapsed"] = time(store, "sync", "elapsed")
        tables.append(table(f"CPU on {STORES[store]}, ms", columns))
    tables.append(table("Added memory, MiB", {i: highest_memory(i) for i in interfaces}))
    return "\n\n".join([*tables, report.machine(os.getloadavg()[1:2])])


def _title(name):
    return CASES[name].title.format(f"{CASES[name].usual:,}")
