"""Synchronize a survey's output images with its store, rendering only those that changed."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import av
import cv2
import numpy as np

from ...concurrency import map_with_prefetch
from ...fileio.atomic_write import replace_file, write_atomically
from ...fileio.directories import remove_with_empty_parents
from ...fileio.paths import make_portable_path
from ..frame_cache import FrameCache
from ..overlays import ImageSpec, make_maxn_spec, make_overlay_spec, make_raw_frame_spec
from ..results import Results
from ..statistics import MaxN
from ..store import File

_THREAD_COUNT = min(os.cpu_count() or 1, 4)
_BACKUP_PREFIX = "maxn/."

_RenderJob = tuple[ImageSpec, np.ndarray | None, bytes | None]  # spec, image, class map as PNG


def write_images(
    results: Results, frame_cache: FrameCache, maxima: Sequence[MaxN]
) -> tuple[set[str], list[str]]:
    """Render the outdated images and overlay videos, and remove those that are no longer needed.

    Returns:
        The names of the outputs that are up to date, and those of the unreadable input files.
    """
    store, current = results.store, set[str]()
    required: dict[str, File] = {}
    _back_up_stale_maxn_images(results, maxima)

    def iterate_outdated_specs() -> Iterator[ImageSpec]:
        for spec in iterate_image_specs(results, maxima):
            required[spec.name] = spec.file
            if _reuse_image(results, spec.name, spec.signature):
                current.add(spec.name)
            else:
                store.delete_image_signature(spec.name)
                store.commit()  # an open transaction would block a review while this renders
                yield spec

    def run_job(job: _RenderJob) -> ImageSpec | None:
        spec, image, class_map = job
        if image is None:
            try:
                image = frame_cache.read_image(spec.file, spec.frame.index)
            except FileNotFoundError:
                return None
        spec.write(results, image, class_map)
        return spec

    jobs = _create_jobs(results, frame_cache, iterate_outdated_specs())
    for spec in filter(None, map_with_prefetch(run_job, jobs, _THREAD_COUNT)):
        store.set_image_signature(spec.name, spec.signature)
        store.commit()
        current.add(spec.name)
    for file in results.files if results.settings.overlay_video else ():
        if file.is_video and any(results.iterate_frame_metadata(file)):
            required[name := make_portable_path(f"overlay_videos/{file.name}.mp4")] = file
            if _write_overlay_video(results, frame_cache, file, name):
                current.add(name)

    # While an input is missing, its outdated overlays stay. Outdated MaxN images are removed,
    # because a table must not link to a wrong image.
    outdated = required.keys() - current
    for name in outdated:
        if name.startswith("maxn/"):
            remove_with_empty_parents(results.directory, name)
        else:
            store.set_image_signature(name, "outdated")
    unused = store.get_image_signatures().keys() - required.keys()
    backups = {name for name in unused if name.startswith(_BACKUP_PREFIX)}
    if backups and not all(map(results.locations.find_path, results.files)):
        unused -= backups
    for name in unused:
        remove_with_empty_parents(results.directory, name)
        store.delete_image_signature(name)
    return current, sorted({required[name].name for name in outdated})


def iterate_image_specs(results: Results, maxima: Sequence[MaxN]) -> Iterator[ImageSpec]:
    """Yield a spec for each image that the survey should have, in file and frame order."""
    settings = results.settings
    maxima_by_frame: dict[File, dict[int, list[MaxN]]] = defaultdict(lambda: defaultdict(list))
    for maxn in maxima:
        if maxn.value:
            maxima_by_frame[maxn.file][maxn.frame_index].append(maxn)

    for file in results.files:
        renders_all = settings.all_overlays or not file.is_video
        saves_frames = settings.save_frames and file.is_multi_frame
        stored_previews = [] if renders_all else results.store.get_preview_indices(file)
        previews = {index for index in stored_previews if results.is_in_deployment(file, index)}
        if renders_all or saves_frames:
            frames = results.iterate_frames(file, with_unsampled=True)
        else:
            indices = sorted(previews | maxima_by_frame[file].keys())
            frames = (results.get_reported_frame(file, index) for index in indices)
        for frame in frames:
            if (renders_all and frame.is_sampled) or frame.index in previews:
                yield make_overlay_spec(results, file, frame, from_preview=not renders_all)
            if saves_frames and frame.is_sampled:
                yield make_raw_frame_spec(file, frame)
            for maxn in maxima_by_frame[file].get(frame.index, ()):
                yield make_maxn_spec(results, maxn, frame)


def _back_up_stale_maxn_images(results: Results, maxima: Sequence[MaxN]) -> None:
    """Move previous MaxN images to hidden names: without the inputs, they cannot be recreated."""
    signatures = set()
    for maxn in maxima:
        if maxn.value:
            frame = results.get_reported_frame(maxn.file, maxn.frame_index)
            signatures.add(make_maxn_spec(results, maxn, frame).signature)
    for name, signature in results.store.get_image_signatures().items():
        if name.startswith("maxn/") and signature not in signatures:
            _reuse_image(results, f"{_BACKUP_PREFIX}{signature}.jpg", signature)


def _reuse_image(results: Results, name: str, signature: str) -> bool:
    """Return whether an image with ``signature`` exists, and move it to ``name`` if so."""
    directory, store = results.directory, results.store
    existing_names = [
        item for item in store.find_images_by_signature(signature) if (directory / item).is_file()
    ]
    if existing_names and name not in existing_names:
        old_name = existing_names[0]
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(directory / old_name, directory / name)
        remove_with_empty_parents(directory, old_name)
        store.delete_image_signature(old_name)
        store.set_image_signature(name, signature)
        store.commit()
    return bool(existing_names)


def _create_jobs(
    results: Results, frame_cache: FrameCache, specs: Iterable[ImageSpec]
) -> Iterator[_RenderJob]:
    """Yield a job for each spec. Video frames are decoded here, in order, or else skipped."""
    for spec in specs:
        file, frame_index, image = spec.file, spec.frame.index, None
        if spec.from_preview and (jpeg := results.store.get_preview(file, frame_index)):
            image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
        elif file.is_video and (image := frame_cache.find_image(file, frame_index)) is None:
            continue
        yield spec, image, results.store.get_class_map(file, frame_index)


def _write_overlay_video(results: Results, frame_cache: FrameCache, file: File, name: str) -> bool:
    """Write a video of the sampled frames with overlays, and return whether it is up to date."""

    def iterate_specs() -> Iterator[ImageSpec]:
        return (make_overlay_spec(results, file, frame) for frame in results.iterate_frames(file))

    frame_signatures = "".join(spec.signature for spec in iterate_specs())
    signature = hashlib.sha256(frame_signatures.encode()).hexdigest()
    if _reuse_image(results, name, signature):
        return True
    if results.locations.find_path(file) is None:
        return False
    results.store.delete_image_signature(name)
    results.store.commit()
    with write_atomically(results.directory / name) as data, av.open(data, "w", "mp4") as container:
        frame_rate = Fraction(results.settings.fps).limit_denominator(10_000)
        stream = container.add_stream("h264", frame_rate, {"preset": "veryfast"})
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"
        jobs = _create_jobs(results, frame_cache, iterate_specs())
        for index, (spec, frame, class_map) in enumerate(jobs):
            assert frame is not None
            image = spec.render(frame, class_map)
            if index == 0:  # H.264 requires even dimensions
                codec.height, codec.width = (side + side % 2 for side in image.shape[:2])
            image = np.asarray(cv2.resize(image, (codec.width, codec.height)), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode())
    results.store.set_image_signature(name, signature)
    return True
