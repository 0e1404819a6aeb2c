"""Ctrl-C can land between any two instructions, which would leave a lock or a claim held."""

import signal
import threading
from types import FrameType
from typing import Any


class Uninterrupted:
    """A block after which a first Ctrl-C takes effect. A second one does so at once."""

    _handler: Any = None
    _is_pressed = False

    def __enter__(self) -> None:
        # Signals are handled in the main thread alone.
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler) and not isinstance(handler, Uninterrupted):
                self._handler = handler
                try:
                    signal.signal(signal.SIGINT, self)
                except ValueError:  # A sub-interpreter has a main thread, but gets no signals.
                    self._handler = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._is_pressed = not self._is_pressed
        if not self._is_pressed:
            self._handler(number, frame)

    def __exit__(self, *_: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            if self._is_pressed:
                self._handler(signal.SIGINT, None)
