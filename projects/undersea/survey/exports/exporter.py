"""Update all of a survey's outputs from its store."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...fileio.atomic_write import replace_file
from ...fileio.checksums import compute_file_hash
from ...fileio.csv_tables import write_spreadsheet
from ...fileio.directories import iterate_copy_names, remove_with_empty_parents
from ...fileio.paths import make_portable_path
from ..corrections.export_settings import record_export_settings
from ..cover.groups import GroupSummary
from ..cover.summary import CoverAnalysis
from ..frame_cache import FrameCache
from ..results import Results
from ..statistics import build_timelines, compute_maxn, load_series
from ..store import Store
from .annotations import write_coco, write_viame
from .checkem import CheckemExport
from .cover_tables import iterate_cover_outputs
from .csv_tables import write_counts, write_maxn
from .group_tables import iterate_group_outputs
from .html_report import write_report
from .image_cache import write_images
from .review_tables import (
    iterate_logged_annotations,
    list_unmatched_edits,
    write_review_log,
    write_tracks,
    write_unmatched,
)

_BACKUP_DIRECTORY = "edited"


class ExportResult(NamedTuple):
    image_count: int  # photos and frames
    backup_paths: list[Path]  # of the tables that a user had edited
    missing_files: list[str]  # unreadable inputs, whose images could not be rendered
    unclassified_names: list[str]  # the classes that CheckEM will drop
    cover_notes: list[str]  # messages for the user


def export_survey(results: Results, rebuild: bool) -> ExportResult:
    """Write the outputs. Tables that are up to date are skipped unless ``rebuild`` is set."""
    store, series_by_file = results.store, load_series(results)
    timelines = build_timelines(results, series_by_file)
    maxima = [maxn for timeline in timelines for maxn in compute_maxn(results, timeline)]
    analysis = CoverAnalysis(results)
    covers = [cover for timeline in timelines for cover in analysis.compute_cover(timeline)]
    groups = GroupSummary(results, timelines, maxima, covers)
    checkem = CheckemExport(results, timelines)
    tables = _TableWriter(
        store, skip_existing=bool(store.get_property("is_exported")) and not rebuild
    )
    store.mark_dirty()  # until every output is written
    store.commit()

    tables.write("counts.csv", partial(write_counts, results, timelines, series_by_file))
    if maxima:
        tables.write("maxn.csv", partial(write_maxn, results, maxima))
        for name, write_table in checkem.iterate_tables():
            tables.write(name, write_table)
    for name, write_table in iterate_cover_outputs(analysis, timelines, covers):
        tables.write(name, write_table)
    for name, write_table in iterate_group_outputs(groups):
        tables.write(name, write_table)
    if problems := results.problems.items():
        tables.write(
            "skipped.csv", lambda path: write_spreadsheet(path, ["file", "problem"], problems)
        )
    if reasons := [(file.name, file.problem) for file in results.ignored_files]:
        tables.write(
            "passed_over.csv", lambda path: write_spreadsheet(path, ["file", "reason"], reasons)
        )
    tables.write("annotations.json", partial(write_coco, results, results.files))
    if maxima and any(file.is_video for file in results.files):
        tables.write("tracks.csv", partial(write_tracks, results, timelines))
    if any(iterate_logged_annotations(results)):
        tables.write("review_log.csv", partial(write_review_log, results))
    if list_unmatched_edits(results):
        tables.write("unmatched.csv", partial(write_unmatched, results))
    for name, files in results.sequences.items():
        prefix = f"sequences/{name}/" if len(results.sequences) > 1 else ""
        tables.write(f"{prefix}detections.csv", partial(write_viame, results, files))
        if prefix and files[0].is_video:  # DIVE reads one video at a time
            tables.write(f"{prefix}annotations.json", partial(write_coco, results, files))

    with closing(FrameCache(results.locations, results.settings.fps)) as frame_cache:
        image_names, missing_files = write_images(results, frame_cache, maxima)
    writer = partial(
        write_report, results, series_by_file, timelines, maxima, covers, groups, image_names
    )
    tables.write("report.html", writer, force=True)  # missing inputs may be available again
    tables.remove_stale_tables()
    record_export_settings(results)
    store.set_property("is_exported", results.annotations.is_current)  # a review may be running
    store.commit()
    image_count = sum(series.sample_count for series in series_by_file.values())
    notes = [*analysis.generate_notes(), *groups.generate_notes()]
    unclassified_names = checkem.find_unclassified_names()
    return ExportResult(image_count, tables.backup_paths, missing_files, unclassified_names, notes)


class _TableWriter:
    """Replaces tables atomically, and first backs up any that a user has edited."""

    def __init__(self, store: Store, skip_existing: bool) -> None:
        self.store, self.skip_existing = store, skip_existing
        self.backup_paths: list[Path] = []
        self._current_names: set[str] = set()
        self._hashes = defaultdict(set)
        for name, table_hash in store.get_table_digests():
            self._hashes[name].add(table_hash)

    def write(self, name: str, writer: Callable[[Path], object], force: bool = False) -> None:
        name = make_portable_path(str(PurePosixPath(name)))
        path, temporary_path = self.store.directory / name, self.store.directory / ".table.partial"
        self._current_names.add(name)
        if self.skip_existing and path.exists() and not force:
            return
        writer(temporary_path)
        # Both hashes are recorded while the file is replaced, so that if the process is killed,
        # neither the old table nor the new one is mistaken for an edited one.
        self.store.add_table_digest(name, new_hash := compute_file_hash(temporary_path))
        self.store.commit()
        self._hashes[name].add(new_hash)
        self._back_up_if_edited(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            replace_file(temporary_path, path)
        except PermissionError as error:
            raise PermissionError(
                f"cannot replace {path}. If it is open in a spreadsheet, close it and run again"
            ) from error
        self.store.delete_table_digests(name, except_digest=new_hash)
        self.store.commit()

    def remove_stale_tables(self) -> None:
        """Remove the tables of previous exports that are not part of this one."""
        for name in self._hashes.keys() - self._current_names:
            self._back_up_if_edited(name)
            remove_with_empty_parents(self.store.directory, name)
            self.store.delete_table_digests(name)

    def _back_up_if_edited(self, name: str) -> None:
        path = self.store.directory / name
        if path.exists() and compute_file_hash(path) not in self._hashes[name]:
            backup_names = iterate_copy_names(name.removesuffix(path.suffix), path.suffix)
            candidates = (self.store.directory / _BACKUP_DIRECTORY / item for item in backup_names)
            backup_path = next(candidate for candidate in candidates if not candidate.exists())
            backup_path.parent.mkdir(parents=True, exist_ok=True)
            self.backup_paths.append(path.replace(backup_path))
