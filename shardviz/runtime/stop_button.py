"""The stop button and Ctrl-C, held back until they can do no harm."""

import signal
import threading
from typing import Any


class StopButton:
    """While entered, SIGINT sets `pressed`; KeyboardInterrupt is raised on leaving.

    Raised wherever it fell, it could cut a message in half and cost the ranks their variables.
    """

    def __init__(self) -> None:
        self.pressed = False
        self._is_held = False

    def __enter__(self) -> "StopButton":
        on_main_thread = threading.current_thread() is threading.main_thread()
        # A program that has its own handler has its own plans for the signal.
        if on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._press)
            self._is_held = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if self._is_held:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.pressed and kind is not KeyboardInterrupt:
            raise KeyboardInterrupt from None

    def _press(self, *_: Any) -> None:
        self.pressed = True
