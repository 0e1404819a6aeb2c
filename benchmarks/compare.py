"""Some clients on some workloads, taking turns. It prints each figure, and rewrites nothing."""

import argparse
from contextlib import ExitStack, closing

from processes import Contender, scripted_server, take_turns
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
            print(f"{WORKLOADS[name].title}: CPU, ÷ the first, peak memory, disk")
            figures = take_turns(contenders, name, given.repeats, limit=60)
            first = next(iter(figures.values())).cpu
            for label, (cpu, peak, disk, remark) in figures.items():
                sizes = f"{(peak or 0) / 2**20:5.0f} MiB {disk / 2**20:6.1f} MiB"
                print(f"{cpu * 1000:9.2f} ms {cpu / first:6.3f}x {sizes}  {label} {remark}")


if __name__ == "__main__":
    main(arguments())
