"""Weights that others publish on the Hugging Face hub."""

import errno
import socket
import ssl
from pathlib import Path

from huggingface_hub import constants, errors
from safetensors import SafetensorError, safe_open

from vit_uwa.hub import fetch_weights

from ..errors import InputError

_STATUS_CAUSES = {
    401: "the name is wrong, or the token is missing or invalid. Check the name and HF_TOKEN",
    403: "access is denied. Check the model's terms, the permissions of HF_TOKEN and any proxy",
    404: "it has no such model, revision or file. Check the name",
    429: "the rate limit is exceeded. Retry later, or set HF_TOKEN for a higher limit",
}
_UNREACHABLE_ERRNOS = errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL


def is_hub_name(source: str | Path) -> bool:
    """Return whether ``source`` is a name such as ``timm/resnet50.tv_in1k``, rather than a file."""
    return str(source).startswith("timm/") and not Path(source).exists()


def download_weights(name: str, revision: str | None = None) -> Path:
    """Return the weights file of a model. Once it is in the cache, the hub is not asked again."""
    try:
        path = fetch_weights(name, revision)
    except Exception as error:  # the hub's client lets through those of its own libraries
        cause = _describe_failure(error)
        raise InputError(f"cannot get {name} from {constants.ENDPOINT}: {cause}") from error
    try:
        with safe_open(path, "np"):
            return path
    except SafetensorError as error:
        raise InputError(
            f"the cached copy of {name} is damaged ({error}): delete {path.resolve()}, and it is "
            "downloaded again"
        ) from error


def _describe_failure(error: BaseException) -> str:
    """Return the cause and the fix for the first known exception in the chain of ``error``."""
    # The client wraps most causes in LocalEntryNotFoundError, and httpx wraps socket errors.
    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner)
    causes = (cause for cause in chain if not isinstance(cause, errors.LocalEntryNotFoundError))
    unknown = next(causes, error)
    known_causes = filter(None, map(_describe_known_error, chain))
    return next(known_causes, f"{type(unknown).__name__}: {unknown}")


def _describe_known_error(error: BaseException) -> str | None:
    cache_directory = constants.HF_HUB_CACHE
    match error:
        case errors.OfflineModeIsEnabled():
            return "it is not in the cache, and offline mode is on. Unset HF_HUB_OFFLINE"
        case errors.HFValidationError():
            return "that is not a valid model name"
        case errors.HfHubHTTPError() if error.response is not None:
            status = error.response.status_code
            default = "the server is unavailable. Retry later" if status >= 500 else "bad request"
            return f"HTTP {status}, {_STATUS_CAUSES.get(status, default)}"
        case errors.FileMetadataError():
            return "the response is not a hub's. Check HF_ENDPOINT, and any proxy or login portal"
        case ssl.SSLError():
            return f"TLS failed ({error}). Check this computer's clock, certificates and proxy"
        case ConnectionError() | TimeoutError() | socket.gaierror():
            return _describe_connection_error(error)
        case OSError() if error.errno in _UNREACHABLE_ERRNOS:
            return _describe_connection_error(error)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"the disk of {cache_directory} is full. Free some space, or set HF_HUB_CACHE"
        case OSError() if error.filename is not None:
            return (
                f"the cache {cache_directory} is unusable ({error}). Set HF_HUB_CACHE to a "
                "writable directory"
            )
    return None


def _describe_connection_error(error: OSError) -> str:
    return f"no connection ({error}). Connect this computer to the internet for this one download"
