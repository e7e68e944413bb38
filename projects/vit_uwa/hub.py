"""Download of pretrained weights from the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download

_FILENAME = "model.safetensors"
_TIMEOUT_NAMES = "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"
_MAX_TIMEOUT_SECONDS = 2_000_000  # epoll takes milliseconds as a signed 32-bit integer


def fetch_weights(name: str, revision: str | None = None) -> Path:
    """Return the path of the weights of the model ``name``. A cached file needs no request."""
    with suppress(errors.EntryNotFoundError):
        return Path(hf_hub_download(name, _FILENAME, revision=revision, local_files_only=True))
    with _limit_timeouts():
        return Path(hf_hub_download(name, _FILENAME, revision=revision))


@contextmanager
def _limit_timeouts() -> Iterator[None]:
    """Limit the client's timeouts to values that do not raise ``OverflowError`` in httpcore2.

    The client reads them from the environment on import, and they override ``etag_timeout``.
    """
    timeouts = {name: getattr(constants, name) for name in _TIMEOUT_NAMES}
    for name, seconds in timeouts.items():
        setattr(constants, name, min(seconds, _MAX_TIMEOUT_SECONDS))
    try:
        yield
    finally:
        vars(constants).update(timeouts)
