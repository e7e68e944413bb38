"""Process frames on the workers of a Dask cluster, which must see the files at the same paths.

A job is a segment of a video or a batch of photos. It has no side effects, so Dask can repeat it if
its worker is lost. Jobs and results are sent as pickled bytes, which a worker opens only after it
has compared the versions of undersea.
"""

import importlib.metadata
import math
import pickle
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from itertools import islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

from .. import __version__
from ..errors import InputError
from ..inference import Detector, ModelInfo, ModelOptions, load_detector
from ..process import keep_freed_memory
from .deployments import Span
from .frame_processing import FrameProcessor, FrameResult
from .frame_source import EndOfFile, FrameRequest
from .migration_0_1 import MigratedDetector
from .options import Settings
from .results import Results
from .store import File, create_memory_store

if TYPE_CHECKING:
    from distributed import Client, Future

SEGMENT_LENGTH = 256  # samples. A worker also decodes 12 more, for the background of the outermost.
PHOTO_BATCH_SIZE = 32
_JOBS_PER_WORKER = 2  # one runs while the next waits
# Other formats have no index, so each segment would have to read the file from its start.
_SEEKABLE_SUFFIXES = (".360", ".avi", ".insv", ".m4v", ".mkv", ".mov", ".mp4", ".webm")
_LOAD_LOCK = threading.Lock()

_Job = list[FrameRequest]


class WorkerSetup(NamedTuple):
    """What a worker needs to build a ``FrameProcessor``."""

    detector: Detector | ModelOptions  # a custom detector, or the options to load one with
    model: ModelInfo
    settings: Settings


@dataclass
class _FileProgress:
    file: File
    request_count: int
    end_markers: dict[int, EndOfFile] = field(default_factory=dict)  # by the start of their window


@contextmanager
def connect_to_scheduler(address: str) -> Iterator["Client"]:
    if find_spec("distributed") is None:
        raise ModuleNotFoundError(
            '--scheduler needs Dask: run `pip install ".[cluster]"` in the checkout of undersea'
        )
    from distributed import Client
    from distributed.comm import get_address_host_port

    try:
        get_address_host_port(address)  # a client with a malformed address takes a minute to close
        client = Client(address, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot connect to a Dask scheduler at {address}: {error}") from error
    with client:
        versions = client.run(importlib.metadata.version, "undersea", on_error="return")
        for worker, version in versions.items():
            _require_same_version(
                worker, version if isinstance(version, str) else None, __version__
            )
        yield client


def process_on_cluster(
    client: "Client", setup: WorkerSetup, requests: Iterable[FrameRequest]
) -> Generator[FrameResult | EndOfFile, None, None]:
    """Yield results as their jobs finish, and each file's end marker after its last result."""
    import cloudpickle
    from distributed import as_completed

    try:
        setup_bytes = cloudpickle.dumps(setup)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"the detector cannot be sent to the workers: {error}") from error
    progress: dict[int, _FileProgress] = {}
    jobs = _create_jobs(requests, setup.settings.fps, progress)
    running: dict[Future, _Job] = {}
    completed = as_completed(loop=client.loop)

    def submit_jobs() -> None:
        capacity = _JOBS_PER_WORKER * max(len(client.nthreads()), 1)
        for job in islice(jobs, max(capacity - len(running), 0)):
            sizes = [request.file.size if request.path.exists() else None for request in job]
            arguments = __version__, setup_bytes, pickle.dumps((job, sizes))
            running[future := client.submit(run_job, *arguments, pure=False)] = job
            completed.add(future)

    if not client.nthreads():
        print(f"Waiting for a worker to join {client.scheduler.address}", file=sys.stderr)
    submit_jobs()
    for future in completed:
        job = running.pop(future)
        items = _collect_results(future, job)
        submit_jobs()
        yield from _merge_results(items, job, progress)


def run_job(version: str, setup_bytes: bytes, job_bytes: bytes) -> bytes:
    """Process a job on a worker. Its signature must stay the same in all versions."""
    from distributed import get_worker

    worker = get_worker().address
    _require_same_version(worker, __version__, version)
    with _LOAD_LOCK:
        processor = _load_processor(worker, setup_bytes)
    job, sizes = pickle.loads(job_bytes)
    for request, size in zip(job, sizes, strict=True):
        if size is not None and not (request.path.exists() and request.path.stat().st_size == size):
            raise InputError(
                f"the worker {worker} does not see {request.path}, or sees another file there: "
                "mount the footage at the same path on every computer"
            )
    return pickle.dumps(list(processor.process_requests(job)))


def _require_same_version(worker: str, actual: str | None, expected: str) -> None:
    if actual != expected:
        installed = "no undersea" if actual is None else f"undersea {actual}"
        raise InputError(
            f"the worker {worker} has {installed}, but this computer has undersea {expected}: "
            "install that version there, or stop that worker"
        )


@lru_cache(1)
def _load_processor(worker: str, setup_bytes: bytes) -> FrameProcessor:
    keep_freed_memory()
    detector, model, settings = pickle.loads(setup_bytes)
    if isinstance(detector, ModelOptions):
        try:
            detector = load_detector(detector)
        except (InputError, OSError, ModuleNotFoundError) as error:
            raise InputError(f"the worker {worker} cannot load the model: {error}") from error
    if detector.info.digest != model.digest:
        raise InputError(
            f"the worker {worker} has the model {detector.info.name} (SHA-256 "
            f"{detector.info.digest}), but the survey has {model.name} (SHA-256 {model.digest}): "
            "give it the same model file, or stop that worker"
        )
    store = create_memory_store()
    store.save_metadata(settings, model)
    return FrameProcessor(MigratedDetector.wrap_if_needed(detector, store), Results(store))


def _create_jobs(
    requests: Iterable[FrameRequest], fps: float, progress: dict[int, _FileProgress]
) -> Iterator[_Job]:
    """Yield the jobs for ``requests``, and add each of their files to ``progress``."""
    photos: _Job = []
    for request in requests:
        parts = _split_request(request, fps)
        progress[request.file.id] = _FileProgress(request.file, len(parts))
        if request.file.is_video:
            yield from ([part] for part in parts)
            continue
        photos += parts
        if len(photos) == PHOTO_BATCH_SIZE:
            yield photos
            photos = []
    if photos:
        yield photos


def _split_request(request: FrameRequest, fps: float) -> list[FrameRequest]:
    """Split a video into segments. The last has no end, since the duration is an estimate."""
    file, path, spans, processed, _ = request
    if not (file.is_video and file.duration and path.suffix.lower() in _SEEKABLE_SUFFIXES):
        return [request]
    pending = [
        index
        for index in range(math.floor(file.duration * fps))
        if index not in processed and any(span.contains(index) for span in spans)
    ]
    length = math.ceil(len(pending) / math.ceil(len(pending) / SEGMENT_LENGTH)) if pending else 1
    bounds = pairwise([0, *pending[length::length], math.inf])
    return [request._replace(window=Span(int(first), end)) for first, end in bounds]


def _collect_results(future: "Future", job: _Job) -> list[FrameResult | EndOfFile]:
    from distributed import KilledWorker

    try:
        return pickle.loads(future.result())
    except KilledWorker:
        problem = "was not read, since every worker that tried to has died"
        return [EndOfFile(request.file, problem, is_retryable=True) for request in job]
    except CancelledError as error:
        raise ConnectionError(
            "the connection to the Dask scheduler was lost. To continue, run the command again"
        ) from error
    finally:
        future.release()


def _merge_results(
    items: Iterable[FrameResult | EndOfFile], job: _Job, progress: dict[int, _FileProgress]
) -> Iterator[FrameResult | EndOfFile]:
    """Replace the workers' copies of each file by the original, and merge its end markers."""
    window_starts = {request.file.id: request.window.first for request in job}
    for item in items:
        entry = progress[item.file.id]
        file = entry.file
        file.fingerprint = file.fingerprint or item.file.fingerprint
        file.page_count = item.file.page_count
        if isinstance(item, FrameResult):
            item.file = file
            yield item
            continue
        entry.end_markers[window_starts[file.id]] = item
        if len(entry.end_markers) == entry.request_count:
            markers = [marker for _, marker in sorted(progress.pop(file.id).end_markers.items())]
            worst = max(markers, key=lambda marker: (marker.is_retryable, bool(marker.problem)))
            yield worst._replace(file=file)
