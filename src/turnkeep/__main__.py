"""The `turnkeep` program."""

import atexit
import gc


def run() -> None:
    # Most of a short run is imports, which make no garbage; looking for it costs a fifth of them.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from turnkeep.cli.main import main

    main(prog_name="turnkeep")


if __name__ == "__main__":
    run()
