"""Textual's driver for POSIX terminals, with Alt+Enter told from Enter."""

import os
import select
from contextlib import suppress
from copy import copy
from threading import Thread

from textual.drivers.linux_driver import LinuxDriver


class Driver(LinuxDriver):
    def run_input_thread(self) -> None:
        """Textual's parser drops the ESC of ESC CR, so it reads from a pipe that has Ctrl+J."""
        parsing = copy(self)
        parsing.process_message = self.process_message  # type: ignore[method-assign]
        parsing.fileno, pipe = os.pipe()
        relay = Thread(target=self._relay, args=[pipe], daemon=True)
        relay.start()
        try:
            LinuxDriver.run_input_thread(parsing)
        finally:
            os.close(parsing.fileno)
        relay.join()

    def _relay(self, pipe: int) -> None:
        with suppress(OSError):
            while not self.exit_event.is_set():
                if select.select([self.fileno], [], [], 0.1)[0]:
                    if not (typed := os.read(self.fileno, 4096)):
                        break
                    os.write(pipe, typed.replace(b"\x1b\r", b"\n"))
        os.close(pipe)
