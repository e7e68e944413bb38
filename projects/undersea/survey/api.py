"""The survey's entry points: ``predict`` runs the model, and ``report`` rebuilds the outputs."""

import getpass
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..fileio.directories import STORE_FILE, require_empty_directory
from ..fileio.paths import make_absolute
from ..formatting import format_count, format_names
from ..inference import Detector, ModelInfo, ModelOptions, load_detector
from .cluster import WorkerSetup, connect_to_scheduler, process_on_cluster
from .corrections.annotation_diff import import_edited_file
from .corrections.merge import merge_review
from .cover.groups import resolve_group_columns
from .cover.label_sheet import LabelEntry, read_label_sheet, save_label_sheet
from .cover.point_import import import_points
from .cover.points import identify_training_frames
from .deployments import apply_sheet, read_sheet
from .deployments.assignment import remove_private_sheet_paths
from .deployments.notes import generate_deployment_notes
from .exports import export_survey
from .exports.review_tables import list_unmatched_edits
from .frame_processing import FrameProcessor
from .inputs import Locations, discover_files, get_named_files, register_files
from .migration_0_1 import STORE_FILES, MigratedDetector, add_missing_fingerprints, migrate_survey
from .options import Options, Settings
from .pipeline import ProcessRequests, run_model
from .replaced_files import keep_earlier_cards, link_identical_photos
from .results import Results
from .store import FileType, Store, create_store, lock_survey, open_store
from .taxonomy import SpeciesList, read_species_list, save_species_list


class SurveyResult(NamedTuple):
    """The result of :func:`predict` or :func:`report`."""

    report: Path
    image_count: int  # photos and sampled frames
    problems: dict[str, str]  # by file name, why the file could not be read completely
    was_finished: bool  # a previous run had written the same tables, so they were not rewritten
    notes: list[str]  # messages for the user


def predict(
    inputs: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    progress: bool = True,
    detector: Detector | None = None,
    replace_model: bool = False,
    **options: Any,
) -> SurveyResult:
    """Survey photos, videos and directories of them. A later call resumes or extends the survey.

    Args:
        output: a directory that is new, is empty, or contains a survey.
        progress: show a progress bar.
        detector: a custom model to use instead of ``weights``.
        replace_model: if the survey was made with another model, replace that model's output with
            this one's. The review is kept.
        options: see :class:`Options`.
    """
    requested, directory = Options(**options), Path(output).expanduser()
    discovered = discover_files(inputs, STORE_FILES, requested.table_paths)
    sheet = read_sheet(Path(requested.deployments).expanduser()) if requested.deployments else None
    species_list, custom_detector = _read_species_list(requested), detector
    label_sheet, worker_device = _read_label_sheet(requested), requested.device
    if requested.scheduler:  # this process loads the model only to identify it
        requested = replace(requested, device="cpu")
    if not contains_survey(directory):
        settings = replace(Settings.from_options(requested), group_by=())  # not yet validated
        require_empty_directory(directory)
        detector = detector or load_detector(requested)
        _create_survey(directory, settings, detector.info)

    def load_model_info() -> ModelInfo:
        return (detector or load_detector(requested)).info

    with open_survey(directory, load_model_info) as store, ExitStack() as stack:
        if replace_model:
            detector = detector or load_detector(requested)
        if is_replacing := bool(
            replace_model and detector and detector.info.digest != store.model.digest
        ):
            settings = store.settings.reset_model_options(requested)
        else:
            settings = store.settings.merge_options(requested, directory)
            if detector is None and requested.weights is not None:
                detector = _load_survey_detector(requested, settings)
            if detector is not None:
                _require_same_model(store, detector.info)
            _save_settings(store, settings)

        locations = _load_locations(store)
        changed_paths = register_files(
            store, locations, discovered, add_missing_fingerprints(store, locations)
        )
        if is_replacing and detector:
            _replace_model(store, locations, settings, detector.info)
        if sheet is None and locations.sheet_path and locations.sheet_path.exists():
            sheet = read_sheet(locations.sheet_path)  # its rows may match the new files
        if sheet is not None:
            apply_sheet(store, locations, sheet, settings)
        if species_list is not None:
            save_species_list(store, species_list)
        if label_sheet is not None:
            save_label_sheet(store, label_sheet)
        resolve_group_columns(results := Results(store, locations))
        pending = [
            file
            for file in filter(results.is_pending, results.files)
            if locations.get_path(file).exists() or not file.fingerprint
        ]
        if pending:
            detector = detector or _load_survey_detector(requested, settings)
            _require_same_model(store, detector.info)
            detector = MigratedDetector.wrap_if_needed(detector, store)
            process_requests: ProcessRequests = FrameProcessor(detector, results).process_requests
            if requested.scheduler:
                client = stack.enter_context(connect_to_scheduler(requested.scheduler))
                model_options = replace(
                    _get_model_options(requested, settings), device=worker_device
                )
                setup = WorkerSetup(custom_detector or model_options, store.model, settings)
                process_requests = partial(process_on_cluster, client, setup)
        locations.save()  # after all validation, so that a rejected run changes no file
        store.commit()
        if pending:
            if progress and (image_count := sum(map(store.count_frames, results.files))):
                message = f"Continuing the survey in {directory}, after {image_count} images"
                print(message, file=sys.stderr)
            run_model(process_requests, results, pending, progress)
        link_identical_photos(store, locations)
        notes = keep_earlier_cards(store, locations) or [
            f"{path} has changed, so it was read again. Its earlier results stay in {STORE_FILE}, "
            "and return to the tables if the earlier file is surveyed again."
            for path in changed_paths
        ]
        notes += sheet.notes if sheet else []
        return _export_survey(store, locations, rebuild=False, notes=notes)


def report(
    survey: str | Path,
    *,
    corrections: str | Path | None = None,
    points: str | Path | Sequence[str | Path] = (),
    reviewer: str | None = None,
    force: bool = False,
    **options: Any,
) -> SurveyResult:
    """Rebuild a survey's outputs from its store, without the model.

    Args:
        corrections: an edited copy of the survey's COCO or VIAME file to import first, or
            another survey of the same footage, whose review is merged.
        points: files of labelled points to import, or directories of them.
        reviewer: who edited or labelled the files; by default the current login name.
        force: import the file even if it appears incomplete, or of other footage.
        options: ``threshold``, ``classes``, and the other :class:`Options` that may change.
    """
    requested, directory = Options(**options), Path(survey).expanduser()
    species_list, label_sheet = _read_species_list(requested), _read_label_sheet(requested)
    point_paths = list(map(Path, [points] if isinstance(points, str | Path) else points or ()))
    with open_survey(directory) as store:
        settings, notes = store.settings.merge_options(requested, directory), list[str]()
        settings.get_reported_labels(store.model)  # validate the class names before an import
        if requested.group_by:
            resolve_group_columns(Results(store), settings.group_by)
        if corrections is not None:
            notes += _import_corrections(store, Path(corrections).expanduser(), reviewer, force)
        _save_settings(store, settings)
        if species_list is not None:
            save_species_list(store, species_list)
        if label_sheet is not None:
            save_label_sheet(store, label_sheet)
        locations = _load_locations(store)
        if point_paths:
            author = reviewer or getpass.getuser()
            notes += import_points(point_paths, Results(store, locations), author)
        link_identical_photos(store, locations)
        return _export_survey(store, locations, rebuild=True, notes=notes)


def contains_survey(directory: Path) -> bool:
    return any((directory / name).exists() for name in STORE_FILES)


@contextmanager
def open_survey(
    directory: Path, load_model_info: Callable[[], ModelInfo] | None = None
) -> Iterator[Store]:
    """Lock and open a survey. An old format is first passed to :func:`migrate_survey`."""
    if not contains_survey(directory):
        raise InputError(f"{directory} contains no survey. Create one with `undersea predict`")
    with lock_survey(directory):
        if not (directory / STORE_FILE).exists():
            migrate_survey(directory, load_model_info)
        with open_store(directory) as store:
            yield store


def _import_corrections(store: Store, path: Path, reviewer: str | None, force: bool) -> list[str]:
    if path.is_dir() or path.name == STORE_FILE:
        return merge_review(store, path if path.is_dir() else path.parent)
    return import_edited_file(path, Results(store), reviewer or getpass.getuser(), force)


def _replace_model(
    store: Store, locations: Locations, settings: Settings, model: ModelInfo
) -> None:
    """Delete the previous model's output, unless some of it could not be recomputed."""
    files = filter(store.count_frames, get_named_files(store))
    if missing := [file.name for file in files if locations.find_path(file) is None]:
        raise InputError(
            f"cannot replace the model, because this footage is missing and would lose its "
            f"results: {format_names(missing)}. Add its current path to the inputs"
        )
    settings.get_reported_labels(model)  # validate the class names
    store.delete_model_output()
    store.save_metadata(settings, model)


def _create_survey(directory: Path, settings: Settings, model: ModelInfo) -> None:
    settings.get_reported_labels(model)  # validate the class names before creating any file
    directory.mkdir(parents=True, exist_ok=True)
    with lock_survey(directory):
        if not contains_survey(directory):  # another run may have created it while the model loaded
            create_store(directory, lambda store: store.save_metadata(settings, model))


def _load_locations(store: Store) -> Locations:
    """Load a survey's locations, and move out any private paths that release 0.2.0 left in it."""
    if (locations := Locations(store)).has_private_paths:
        remove_private_sheet_paths(store)
        store.commit()
        locations.save()
    return locations


def _read_species_list(options: Options) -> SpeciesList | None:
    path = options.species_list
    return read_species_list(Path(path).expanduser()) if path else None


def _read_label_sheet(options: Options) -> list[LabelEntry] | None:
    path = options.label_sheet
    return read_label_sheet(Path(path).expanduser()) if path else None


def _load_survey_detector(options: Options, settings: Settings) -> Detector:
    return load_detector(_get_model_options(options, settings))


def _get_model_options(options: Options, settings: Settings) -> ModelOptions:
    """Return the options of a survey's model, with paths that another process can open."""
    weights, config = (
        make_absolute(path) if path and make_absolute(path).is_file() else path
        for path in (options.weights, options.config or settings.config)
    )
    sizes: dict[str, Any] = {"min_size": settings.min_size, "max_size": settings.max_size}
    return replace(options, weights=weights, config=config, **sizes)


def _save_settings(store: Store, settings: Settings) -> None:
    settings.get_reported_labels(store.model)  # validate the class names
    store.save_metadata(settings, store.model)


def _require_same_model(store: Store, model: ModelInfo) -> None:
    if (stored := store.model).digest != model.digest:
        raise InputError(
            f"the survey in {store.directory} was made with {stored.name} "
            f"(SHA-256 {stored.digest}), "
            f"and cannot continue with {model.name} (SHA-256 {model.digest}). Pass the original "
            "model with --weights, or add --replace-model to run the new one and keep the review"
        )


def _export_survey(
    store: Store, locations: Locations, rebuild: bool, notes: list[str]
) -> SurveyResult:
    identify_training_frames(results := Results(store, locations))
    was_finished = bool(store.get_property("is_exported")) and not rebuild
    image_count, backup_paths, missing, unclassified_names, cover_notes = export_survey(
        results, rebuild
    )
    notes += [f"A table that had been edited was moved to {path}." for path in backup_paths]
    if missing:
        notes.append(
            f"The overlays of {len(missing)} files, such as {missing[0]}, could not be drawn, as "
            "their footage is not where it was. Run `undersea predict` on it to find it again."
        )
    if unmatched := list_unmatched_edits(results):
        notes.append(
            f"The model has no detection for {format_count(len(unmatched), 'decision')} of the "
            f"review. See {store.directory / 'unmatched.csv'}."
        )
    notes += [*_generate_notes(results), *cover_notes]
    if unclassified_names:
        notes.append(
            f"CheckEM will drop {format_names(unclassified_names)}, for lack of a family. Name "
            "the animals in the review, and pass a --species-list that has those names."
        )
    return SurveyResult(
        store.directory / "report.html", image_count, results.problems, was_finished, notes
    )


def _generate_notes(results: Results) -> Iterator[str]:
    yield from generate_deployment_notes(results.deployments, bool(results.sheet["entries"]))
    if skipped := [file for file in results.ignored_files if file.kind == FileType.OTHER]:
        yield (
            f"{len(skipped)} other files were passed over, such as {skipped[0].name}. "
            f"See {results.directory / 'passed_over.csv'}."
        )
