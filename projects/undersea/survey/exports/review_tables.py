"""Write the tables of tracks and of reviewers' decisions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...fileio.csv_tables import write_spreadsheet
from ..annotations import Change, ClassRename, Confirmation, Edit, Point
from ..results import Results
from ..statistics import Timeline
from .annotations import TrackIdAllocator
from .csv_tables import write_deployment_table

_DECISION_HEADER = ["time", "reviewer", "action", "file", "frame", "seconds", "class"]
_DECISION_HEADER += ["previous_class", "left", "top", "right", "bottom"]

_Decision = Edit | Confirmation | ClassRename


@dataclass
class _TrackSummary:
    label: int
    file_name: str
    rows: list[int] = field(default_factory=list)  # of its timeline
    max_score: float = 0
    authors: set[str] = field(default_factory=set)


def write_tracks(results: Results, timelines: Sequence[Timeline], path: Path) -> None:
    """Write a row for each track in each deployment, with its id in ``annotations.json``."""
    rows_by_frame = defaultdict(list)
    for timeline in timelines:
        for row, (segment, frame_index) in enumerate(timeline.frames):
            rows_by_frame[segment.file, frame_index].append((timeline, row))
    tracks: dict[tuple[Timeline, int], _TrackSummary] = {}
    track_ids = TrackIdAllocator()
    for file in (file for file in results.files if file.is_video):
        for frame in results.iterate_frames(file, with_masks=False):
            state = results.annotations.states[file].get(frame.index)
            authors = {item.detection.id: item.named_by for item in state.animals} if state else {}
            for detection in frame.detections:
                track_id = track_ids.get_id(file, detection)
                if not results.is_counted(detection.label):
                    continue
                for timeline, row in rows_by_frame[file, frame.index]:
                    summary = _TrackSummary(detection.label, file.name)
                    summary = tracks.setdefault((timeline, track_id), summary)
                    summary.rows.append(row)
                    summary.max_score = max(summary.max_score, detection.score)
                    summary.authors.update(filter(None, [authors.get(detection.id)]))

    def to_cells(timeline: Timeline, track_id: int, track: _TrackSummary) -> list[object]:
        end_rows, fps = (track.rows[0], track.rows[-1]), results.settings.fps
        return [
            *(timeline.name, track_id, results.classes[track.label], track.file_name),
            *(timeline.frames[row][1] for row in end_rows),
            *(timeline.get_seconds(row, fps) for row in end_rows),
            *(len(track.rows), track.max_score, "; ".join(sorted(track.authors))),
        ]

    header = ["deployment", "track", "class", "file", "first_frame", "last_frame"]
    header += ["first_seconds", "last_seconds", "frames", "max_score", "named_by"]
    rows = ((key[0], to_cells(*key, track)) for key, track in tracks.items())
    write_deployment_table(results, path, header, rows)


def write_review_log(results: Results, path: Path) -> None:
    rows = (_to_cells(results, *entry) for entry in iterate_logged_annotations(results))
    write_spreadsheet(path, _DECISION_HEADER, rows)


def iterate_logged_annotations(results: Results) -> Iterator[tuple[Change, _Decision]]:
    """Yield the annotations that are not undone, except points, which have their own table."""
    for change in results.annotations.active_changes:
        yield from ((change, item) for item in change.annotations if not isinstance(item, Point))


def write_unmatched(results: Results, path: Path) -> None:
    rows = (_to_cells(results, *entry) for entry in list_unmatched_edits(results))
    write_spreadsheet(path, _DECISION_HEADER, rows)


def list_unmatched_edits(results: Results) -> list[tuple[Change, Edit]]:
    """Return the edits whose animal the current model does not detect."""
    return [
        entry for *_, state in results.annotations.iterate_states() for entry in state.unmatched
    ]


def count_contributions(results: Results) -> dict[str, Counter[str]]:
    """Count each reviewer's decisions by kind. A decision that was repeated counts once."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for change in results.annotations.active_changes:
        for item in change.annotations:
            if isinstance(item, ClassRename):
                counts[change.author]["rename_class"] += 1
    edits = {
        (change.author, item.action, item.frame, item.target.box)
        for change in results.annotations.active_changes
        for item in change.annotations
        if isinstance(item, Edit)
    }
    for author, action, *_ in edits:
        counts[author][action] += 1
    for file, index, state in results.annotations.iterate_states():
        for author in {change.author for change in state.confirmations}:
            counts[author]["confirm"] += results.is_confirmed(file, index)
    return dict(sorted(counts.items()))


def _to_cells(results: Results, change: Change, item: _Decision) -> Iterator[object]:
    """Yield the cells of ``_DECISION_HEADER``."""
    yield from (f"{change.time[:19]}Z", change.author)
    if isinstance(item, ClassRename):
        yield from ("rename_class", None, None, None, item.new_name, item.old_name, *[None] * 4)
        return
    yield "confirm" if isinstance(item, Confirmation) else str(item.action)
    if frames := results.annotations.find_frames(item.frame):
        file, index = frames[0]
        has_index = file.is_multi_frame and index % 1 == 0
        yield from (file.name, index if has_index else None, results.get_seconds(file, index))
    else:
        yield from [None] * 3  # its footage is not in this survey
    if isinstance(item, Confirmation):
        yield from [None] * 6
    else:
        name, previous_name = item.outcome.name, item.target.name
        yield from (name, None if name == previous_name else previous_name, *item.outcome.box)
