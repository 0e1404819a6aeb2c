"""Commits that fail, as on a full disk. The work is done, and then rolled back."""

from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

from turnkeep import StoreError
from turnkeep.store.database import Database


@contextmanager
def failing_commit(at, lasts=False):
    """Fail write number `at`, from 0, and if it `lasts` all later ones. Yields the failed."""
    run, numbers, failed = Database.run, count(), []

    def run_or_fail(database, work, *, write, **options):
        number = next(numbers) if write else -1

        def doomed(sql):
            work(sql)
            failed.append(number)
            raise StoreError("The disk is full.")

        fails = number == at or (lasts and number > at)
        return run(database, doomed if fails else work, write=write, **options)

    with patch.object(Database, "run", run_or_fail):
        yield failed
