"""Write a survey's counts and MaxN as CSV, for spreadsheets and R."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ...fileio.csv_tables import write_spreadsheet
from ..overlays import get_maxn_image_name
from ..results import Results
from ..statistics import FileSeries, MaxN, Timeline
from ..store import File

# A row's deployment, or the sheet's values for one of its files, and the row's cells.
_Row = tuple[Timeline | dict[str, str], Iterable[object]]


def write_counts(
    results: Results,
    timelines: Sequence[Timeline],
    series_by_file: Mapping[File, FileSeries],
    path: Path,
) -> None:
    counted_classes, cover_classes = results.counted_classes, results.cover_classes
    header = ["file", "frame", "seconds", "taken", "latitude", "longitude"]
    header += [f"count_{name}" for name in counted_classes.values()]
    header += [f"cover_{name}" for name in cover_classes.values()]

    def iterate_rows() -> Iterator[_Row]:
        for timeline in timelines:
            counts = timeline.counts[:, list(counted_classes)].tolist()
            cover = timeline.cover[:, list(cover_classes)].round(4).astype(object)
            cover[~timeline.is_sampled] = None
            for row, ((file, *_), index) in enumerate(timeline.frames):
                has_index = file.is_multi_frame and timeline.is_sampled[row]
                position = index if has_index else None, results.get_seconds(file, index)
                capture = series_by_file[file].capture
                exif = capture.timestamp, capture.latitude, capture.longitude
                cells = file.name, *position, *exif, *counts[row], *cover[row]
                status = timeline.name, _format_bool(timeline.is_confirmed[row])
                yield timeline.deployment.get_values(file), [*cells, *status]

    write_deployment_table(results, path, [*header, "deployment", "confirmed"], iterate_rows())


def write_maxn(results: Results, maxima: Sequence[MaxN], path: Path) -> None:
    timelines = {maxn.timeline for maxn in maxima}
    spans = {timeline: _get_time_span(timeline, results.settings.fps) for timeline in timelines}
    is_complete = {item: results.is_read_in_full(item.deployment) for item in timelines}
    records = [
        _build_maxn_record(results, maxn, is_complete[maxn.timeline], *spans[maxn.timeline])
        for maxn in maxima
    ]
    rows = ((maxn.timeline, record.values()) for maxn, record in zip(maxima, records, strict=True))
    write_deployment_table(results, path, list(records[0]), rows)


def _get_time_span(timeline: Timeline, fps: float) -> tuple[float | None, float | None]:
    """Return the start time of a deployment's first video sample, and the end time of its last."""
    rows = [row for row, (segment, _) in enumerate(timeline.frames) if segment.file.is_video]
    if not rows:
        return None, None
    first, last = (timeline.get_seconds(row, fps) or 0.0 for row in (rows[0], rows[-1]))
    segment = timeline.frames[rows[-1]][0]
    end = segment.offset + segment.file.duration if segment.file.duration else last + 1 / fps
    return first, round(min(last + 1 / fps, end, timeline.deployment.stop), 3)


def _build_maxn_record(
    results: Results, maxn: MaxN, is_read_in_full: bool, start: float | None, end: float | None
) -> dict[str, object]:
    timeline, file, frame_index = maxn.timeline, maxn.file, maxn.frame_index
    fps, has_time = results.settings.fps, maxn.value > 0 and file.is_video
    is_sampled = timeline.is_sampled[maxn.row]
    return {
        "video": file.name if file.is_video else None,
        "class": results.classes[maxn.label],
        "maxn": maxn.value,
        "frame": frame_index if maxn.value and file.is_multi_frame and is_sampled else None,
        "seconds": results.get_seconds(file, frame_index) if has_time else None,
        "mean_count": round(maxn.mean_count, 4),
        "frames_sampled": int(timeline.is_sampled.sum()),
        "fps": None if start is None else fps,
        "threshold": results.threshold,
        "read_in_full": _format_bool(is_read_in_full),
        "picture": get_maxn_image_name(results, maxn) if maxn.value else None,
        "deployment": timeline.name,
        "file": file.name if maxn.value else None,
        "video_frame": results.get_stored_frame(file, frame_index).index_in_video
        if has_time
        else None,
        "deployment_seconds": timeline.get_seconds(maxn.row, fps) if has_time else None,
        "start": start,
        "end": end,
        "confirmed": _format_bool(maxn.is_confirmed),
        "confirmed_by": results.get_confirming_authors(file, frame_index)
        if maxn.is_confirmed
        else None,
        "first_seconds": timeline.get_seconds(maxn.first_row, fps) if has_time else None,
    }


def write_deployment_table(
    results: Results, path: Path, header: list[str], rows: Iterable[_Row]
) -> None:
    """Write a table, appending the extra columns of the deployment sheet."""
    columns = results.sheet["columns"]
    sheet_header = [f"sheet_{name}" if name.casefold() in header else name for name in columns]

    def get_values(source: Timeline | dict[str, str]) -> dict[str, str]:
        return source if isinstance(source, dict) else source.deployment.values or {}

    full_rows = ([*cells, *map(get_values(source).get, columns)] for source, cells in rows)
    write_spreadsheet(path, [*header, *sheet_header], full_rows)


def _format_bool(value: object) -> str:
    return "yes" if value else "no"
