"""A progress bar without process-wide side effects."""

import threading

from tqdm import tqdm

_LOG_INTERVAL_COUNT = 4  # a redirected stream gets a line at the start of each, and one at the end


class ProgressBar(tqdm):
    """A tqdm bar that writes only a few lines to a redirected stream.

    tqdm's default lock would fix multiprocessing's start method, and its monitor thread persist.
    """

    monitor_interval = 0
    _logged_interval = -1

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        # `close` passes `pos`, and terminates the last line itself.
        if pos is not None or self.fp.isatty():
            return super().display(msg, pos)
        interval = _LOG_INTERVAL_COUNT * self.n // self.total if self.total else 0
        if self._logged_interval < interval < _LOG_INTERVAL_COUNT:
            self._logged_interval = interval
            print(self, file=self.fp, flush=True)
        return True


ProgressBar.set_lock(threading.RLock())
