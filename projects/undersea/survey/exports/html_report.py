"""Write report.html, a self-contained file whose size does not grow with the survey."""

import base64
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from ...fileio.atomic_write import write_text_atomically
from ...formatting import format_count, format_names, format_time
from ...geometry import AnnotationArea
from ...media.images import read_image
from ...media.transforms import downscale_image
from ...media.visualization import get_css_colour, to_jpeg
from ..cover.groups import GroupSummary
from ..cover.label_sheet import Role, load_label_sheet
from ..cover.summary import Cover
from ..frame_source import READ_ERRORS
from ..inputs import get_image_name
from ..overlays import get_maxn_image_name
from ..results import Results
from ..statistics import FileSeries, MaxN, Timeline
from ..store import File
from .group_tables import MEASURE_TITLES, render_chart, select_main_measures
from .review_tables import count_contributions, list_unmatched_edits
from .templates import create_environment

# These limit only the page. The tables are complete.
_MAX_CHART_POINTS, _MAX_IMAGES, _MAX_ROWS = 160, 24, 200
_CLASSES_PER_TABLE = 6  # more columns do not fit a printed page
_THUMBNAIL_SIDE = 480


class _Chart(NamedTuple):
    title: str
    x_start_label: str
    x_end_label: str
    y_max: int
    bin_size: int  # images per point, which shows their maximum
    lines: dict[int, list[float]]  # by label


class _GalleryItem(NamedTuple):
    name: str
    timeline: Timeline
    row: int


def write_report(
    results: Results,
    series_by_file: Mapping[File, FileSeries],
    timelines: Sequence[Timeline],
    maxima: Sequence[MaxN],
    covers: Sequence[Cover],
    groups: GroupSummary,
    image_names: Collection[str],
    path: Path,
) -> None:
    """Write the page, embedding a selection of the images in ``image_names``."""
    environment = create_environment()
    environment.filters.update(
        thumbnail=lambda name: _encode_thumbnail(results.directory / name),
        colour=get_css_colour,
        position=partial(_format_position, results),
        maxn_image_name=partial(get_maxn_image_name, results),
    )
    all_series = series_by_file.values()
    image_counts = {file: series.sample_count for file, series in series_by_file.items()}
    frame_count = sum(count for file, count in image_counts.items() if file.is_video)
    photo_count = sum(image_counts.values()) - frame_count
    nonzero_maxima = sorted((maxn for maxn in maxima if maxn.value), key=lambda maxn: -maxn.value)
    methods = [
        *_describe_methods(results, len(timelines), photo_count, frame_count, nonzero_maxima),
        *_describe_cover_methods(results, covers),
        *_describe_group_methods(groups),
    ]
    chart = render_chart(groups).encode() if (group_means := select_main_measures(groups)) else b""
    page = environment.get_template("report.html").render(
        format_count=format_count,
        class_names=results.classes,
        counted_labels=list(results.counted_classes),
        cover_names=list(dict.fromkeys(cover.name for cover in covers)),
        labels_by_name={name: label for label, name in results.classes.items()},
        point_count=_count_points(covers),
        detected_names=[
            results.classes[i] for i in sorted({maxn.label for maxn in nonzero_maxima})
        ],
        has_class_map=results.model.has_class_map,
        contributions=count_contributions(results),
        unmatched_count=len(list_unmatched_edits(results)),
        classes_per_table=_CLASSES_PER_TABLE,
        problems=results.problems,
        unlisted_deployments=[deployment.name for deployment in results.unlisted_deployments],
        ignored_files=[file.name for file in results.ignored_files],
        photo_count=photo_count,
        frame_count=frame_count,
        confirmed_count=sum(int(series.is_confirmed.sum()) for series in all_series),
        saturated_count=sum(series.saturated_frame_count for series in all_series),
        timelines=timelines,
        groups=groups,
        maxima={(maxn.timeline, results.classes[maxn.label]): maxn for maxn in maxima},
        covers={(cover.timeline, cover.name): cover for cover in covers},
        nonzero_maxima=nonzero_maxima,
        group_tables={MEASURE_TITLES[measure]: means for measure, means in group_means.items()},
        group_chart=base64.b64encode(chart).decode(),
        charts=[
            _build_chart(results, timeline)
            for timeline in timelines[:_MAX_ROWS]
            if len(timeline.frames) > 1
        ],
        gallery=_select_gallery(results, timelines, image_names),
        methods=" ".join(methods),
        image_names=image_names,
        max_images=_MAX_IMAGES,
        max_rows=_MAX_ROWS,
    )
    with write_text_atomically(path) as stream:
        stream.write(page)


def _format_position(results: Results, timeline: Timeline, row: int) -> str:
    """Return a frame's time on its deployment's clock, or a photo's file name."""
    if (seconds := timeline.get_seconds(row, results.settings.fps)) is not None:
        return format_time(seconds)
    return PurePosixPath(timeline.frames[row][0].file.name).name


def _build_chart(results: Results, timeline: Timeline) -> _Chart:
    """Return the chart of a deployment's counts, or of its cover if no class is counted."""
    labels = results.counted_classes or results.cover_classes
    values = timeline.counts if results.counted_classes else timeline.cover
    bin_size = math.ceil(len(values) / _MAX_CHART_POINTS)
    points = np.maximum.reduceat(values, range(0, len(values), bin_size))
    lines = {label: points[:, label].tolist() for label in labels if points[:, label].any()}
    y_max = 2 * math.ceil(max(map(max, lines.values()), default=1) / 2)
    x_labels = _format_position(results, timeline, 0), _format_position(results, timeline, -1)
    return _Chart(timeline.name, *x_labels, y_max, bin_size, lines)


def _select_gallery(
    results: Results, timelines: Sequence[Timeline], image_names: Collection[str]
) -> list[_GalleryItem]:
    """Split the overlays into equal consecutive groups, and return each one's highest count."""
    items = [
        _GalleryItem(name, timeline, row)
        for timeline in timelines
        for row, (segment, frame_index) in enumerate(timeline.frames)
        if (name := f"overlays/{get_image_name(segment.file, frame_index)}") in image_names
    ]
    labels = list(results.counted_classes)
    totals = np.array([item.timeline.counts[item.row, labels].sum() for item in items])
    groups = np.array_split(np.arange(len(items)), _MAX_IMAGES)
    return [items[group[totals[group].argmax()]] for group in groups if len(group)]


def _encode_thumbnail(path: Path) -> str:
    """Return a downscaled image as a data URL."""
    jpeg = b""
    with suppress(*READ_ERRORS):  # a corrupt overlay must not prevent the report
        jpeg = to_jpeg(downscale_image(read_image(path), _THUMBNAIL_SIDE), quality=72)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _describe_methods(
    results: Results,
    deployment_count: int,
    photo_count: int,
    frame_count: int,
    nonzero_maxima: Sequence[MaxN],
) -> Iterator[str]:
    """Yield the sentences of the methods paragraph."""
    settings, model = results.settings, results.model
    uses_neighbours = frame_count and not settings.single_frames
    counts = {"photo": photo_count, "video frame": frame_count}
    inputs = [format_count(count, noun) for noun, count in counts.items() if count]
    yield (
        f"We analysed {' and '.join(inputs) or 'no images'} from "
        f"{format_count(deployment_count, 'deployment')} with undersea "
        f"{version('undersea')}, using the "
        f"model {model.name} (SHA-256 {model.digest})."
    )
    if frame_count:
        spans = {(item.start, item.stop) for item in results.deployments if item.files[0].is_video}
        span = "between each deployment's own start and end"
        if len(spans) == 1:
            ((start, stop),) = spans
            end = "to the end" if stop == math.inf else f"to {format_time(stop)}"
            span = f"from {format_time(start) if start else 'the start'} {end} of each deployment"
        yield f"Video was sampled at {settings.fps:g} frames a second, {span}."
    tiling = f"in overlapping tiles of {settings.tile} pixels" if settings.tile else "whole"
    limit = f" and a long side of at most {settings.max_size}" if settings.max_size else ""
    is_adaptive = settings.tile is None and model.object_classes
    yield (
        f"Images were analysed {tiling}"
        + (f", at a short side of {model.short_side} pixels{limit}" if model.short_side else "")
        + (
            ", and again in enlarged parts where they were large or crowded."
            if is_adaptive
            else "."
        )
    )
    if results.counted_classes:
        rescoring = ", after adjustment by the neighbouring frames of a video"
        yield (
            f"Detections with a score of at least {results.threshold:g} were counted"
            f"{rescoring if uses_neighbours else ''}. MaxN is the greatest "
            "number of individuals of a class in any one analysed image of a deployment."
        )
        if model.maxn_thresholds or (model.count_thresholds and photo_count):
            yield (
                "Scores were first shifted so that 0.5 is each class's threshold with the least "
                "error in validation: that of counts for photos"
                + (", and that of MaxN for video." if model.maxn_thresholds else ".")
            )
        if model.species:
            yield (
                "Fish were named by their likeness to examples of each species"
                + (
                    ", and each track in a video by its frames' majority."
                    if uses_neighbours
                    else "."
                )
            )
        if contributions := count_contributions(results):
            total = sum(contributions.values(), Counter[str]())
            confirmed_count = sum(maxn.is_confirmed for maxn in nonzero_maxima)
            yield (
                f"{format_count(len(contributions), 'reviewer')} named "
                f"{format_count(total['name'], 'detection')}, deleted {total['delete']:,} and "
                f"added {total['add']:,}, and confirmed {confirmed_count} of the "
                f"{len(nonzero_maxima)} MaxN values above zero. All other detections are "
                "the model's."
            )
        else:
            yield "No detection was reviewed by a person."
    if results.problems:
        yield f"{format_count(len(results.problems), 'file')} could not be found or read in full."


def _describe_cover_methods(results: Results, covers: Sequence[Cover]) -> Iterator[str]:
    model = results.model
    if results.geometry.has_areas:
        areas = {
            results.geometry.get_area(file, frame) or AnnotationArea()
            for file in results.files
            for frame in islice(results.iterate_frame_metadata(file), 1)
        }
        edges = " ({:g} to {:g}% of the width, and {:g} to {:g}% of the height)"
        area = min(areas, default=AnnotationArea())
        detail = edges.format(*area[::2], *area[1::2]) if len(areas) == 1 else ""
        yield f"Only the annotation area of each image was counted{detail}."
    if model.has_cover:
        source = (
            "the model's class for every pixel" if model.has_class_map else "the objects' masks"
        )
        yield (
            f"Cover is the percentage of an image's pixels in a class, from {source}, averaged "
            "over a deployment's images."
        )
    entries = load_label_sheet(results.store)
    if covers and (names := [entry.label for entry in entries if entry.role == Role.EXCLUDED]):
        yield f"The total excludes {format_names(names)}."
    if point_count := _count_points(covers):
        yield (
            f"Cover was corrected with {format_count(point_count, 'labelled random point')}, by "
            "prediction-powered inference with power tuning (Angelopoulos et al., 2023). Its 95% "
            "intervals treat images and points as the two stages of a sample."
        )
    elif covers:
        yield "Cover was not checked against labelled points, so the model's error is unknown."


def _describe_group_methods(groups: GroupSummary) -> Iterator[str]:
    if groups.keys:
        yield (
            f"Means by {' and '.join(groups.columns)} treat deployments as replicates, with "
            "Student's 95% intervals, and Welch's for differences."
        )


def _count_points(covers: Sequence[Cover]) -> int:
    return sum({cover.timeline: cover.point_count for cover in covers}.values())
