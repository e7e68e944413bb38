"""Defer SIGINT and SIGTERM, so that a run can write a checkpoint before it stops."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from detectron2.utils import comm

from ..errors import TrainingInterrupted


@contextmanager
def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install ``handler`` for SIGINT and SIGTERM, if this is the main thread."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    stop_signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {signum: signal.signal(signum, handler) for signum in stop_signals}
    child_handler = signal.getsignal(signal.SIGCHLD)  # `StopRequest.record` resets it
    try:
        yield
    finally:
        for signum, previous_handler in previous_handlers.items():
            signal.signal(signum, previous_handler)
        if is_main_thread and child_handler is not None:
            signal.signal(signal.SIGCHLD, child_handler)


class StopRequest:
    """A stop signal that was received, and is pending."""

    def __init__(self) -> None:
        self.signal_number = 0

    def record(self, signal_number: int, _: FrameType | None = None) -> None:
        self.signal_number = signal_number
        # The loader's workers may get it too, and torch's SIGCHLD handler would raise in mid-step.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def is_pending(self) -> bool:
        """Return whether any process has received a signal. Every process must call this."""
        signal_numbers = comm.all_gather(self.signal_number)
        self.signal_number = max(signal_numbers) or self.signal_number
        return any(signal_numbers)

    def stop(self, signal_number: int = 0, _: FrameType | None = None) -> None:
        """Raise :class:`TrainingInterrupted`. As a signal handler, this stops without delay."""
        if signal_number:
            self.record(signal_number)
        raise TrainingInterrupted(self.signal_number)
