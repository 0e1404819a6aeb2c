"""Some clients on some workloads, taking turns. It prints each figure, and rewrites nothing."""

import argparse
import statistics
from contextlib import ExitStack, closing

from processes import Contender, least, scripted_server, take_turns
from roster import CLIENTS
from workloads import WORKLOADS


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("-c", "--clients", nargs="+", choices=CLIENTS, default=["turnkeep-async"])
    parser.add_argument("-r", "--repeats", type=int, default=5)
    parser.add_argument("--postgres", metavar="URL", help="run on this server too")
    parser.add_argument(
        "--pythons",
        nargs="+",
        default=[None],
        metavar="PYTHON",
        help="run each client with each of these, which may have other versions of turnkeep",
    )
    return parser.parse_args()


def main(given):
    stores = {"SQLite": None} | ({"PostgreSQL": given.postgres} if given.postgres else {})
    with scripted_server() as url, ExitStack() as stack:
        contenders = {
            f"{key}, {store} {python or ''}": stack.enter_context(
                closing(Contender(key, url, postgres, python))
            )
            for key in given.clients
            for store, postgres in stores.items()
            for python in given.pythons
        }
        for name in given.workloads:
            print(f"{WORKLOADS[name].title}: least CPU, ÷ the first, peak memory, disk")
            runs = take_turns(contenders, name, given.repeats, limit=60)
            for label, own in runs.items():
                cpu, peak, disk, remark = least(own)
                sizes = f"{(peak or 0) / 2**20:5.0f} MiB {disk / 2**20:6.1f} MiB"
                shown = ratio(own, next(iter(runs.values())))
                print(f"{cpu * 1000:9.2f} ms {shown} {sizes}  {label} {remark}", flush=True)


def ratio(runs, others):
    """The median over pairs of neighbouring runs, and its standard error."""
    ratios = [run.cpu / other.cpu for run, other in zip(runs, others, strict=False)]
    error = 1.25 * statistics.pstdev(ratios) / len(ratios) ** 0.5
    return f"{statistics.median(ratios):6.3f}x ±{error:.3f}"


if __name__ == "__main__":
    main(arguments())
