"""The options of a run, and the settings that a survey's store keeps of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ..errors import InputError
from ..fileio.paths import make_absolute
from ..geometry import AnnotationArea
from ..inference import ModelInfo, ModelOptions
from ..inference.detector import DEFAULT_THRESHOLD, MIN_STORED_SCORE
from ..labels.class_names import match_classes
from ..labels.formats import suim
from ..serialization import from_stored, get_stored_names, stored_as, to_stored

MAX_FPS = 240
MIN_TILE = 64
# The stored detections depend on these options, which therefore cannot change.
_FIXED_OPTIONS = ("fps", "tile", "single_frames", "config", "min_size", "max_size")


@dataclass(frozen=True)
class Options(ModelOptions):
    """The options of ``predict``. ``None`` keeps a survey's stored value.

    Attributes:
        threshold: the minimum score of a counted detection.
        classes: the names of the classes to report; by default all.
        fps: the number of frames to sample per second of video.
        start, end: the interval of each deployment to sample, in seconds.
        deployments: a sheet that lists the deployments and their files.
        species_list: a table that gives the family, genus and species of each name.
        label_sheet: a table that groups classes for cover, and says which are seabed or excluded.
        annotation_area: what counts of each image: see :meth:`AnnotationArea.parse`.
        group_by: the columns of ``deployments`` that cover and MaxN are compared by.
        scheduler: the address of a Dask scheduler, whose workers then run the model.
        tile: see :class:`ImageInference`.
        single_frames: score each video frame independently, without temporal rescoring.
        save_frames: export the sampled frames, so that their labels can be corrected.
        all_overlays: draw an overlay for every sampled video frame, instead of a subset.
        overlay_video: also write each video with its overlays.
    """

    threshold: float | None = None
    classes: Sequence[str] | None = None
    fps: float | None = None
    start: float | None = None
    end: float | None = None
    deployments: str | Path | None = None
    species_list: str | Path | None = None
    label_sheet: str | Path | None = None
    annotation_area: str | Sequence[float] | None = None
    group_by: str | Sequence[str] | None = None
    scheduler: str | None = None
    tile: int | None = None
    single_frames: bool | None = None
    save_frames: bool | None = None
    all_overlays: bool | None = None
    overlay_video: bool | None = None

    @property
    def table_paths(self) -> list[Path]:
        """The tables that the options name. They may be among the footage."""
        paths = self.deployments, self.species_list, self.label_sheet
        return [make_absolute(path) for path in paths if path]


@dataclass(frozen=True)
class Settings:
    """The options that a survey was made with, each stored under its name in :class:`Options`.

    Two are not options. ``joins_chapters`` is whether the chapters of a recording form one
    deployment with one timeline, and ``min_stored_score`` is the lowest score that is stored.
    """

    threshold: float = stored_as("threshold", default=DEFAULT_THRESHOLD)
    classes: Sequence[str] = stored_as("classes", default=())
    save_frames: bool = stored_as("save_frames", default=False)
    all_overlays: bool = stored_as("all_overlays", default=False)
    overlay_video: bool = stored_as("overlay_video", default=False)
    start: float = stored_as("start", default=0.0)
    end: float | None = stored_as("end", default=None)
    joins_chapters: bool = stored_as("joins_chapters", default=True)
    fps: float = stored_as("fps", default=2.0)
    tile: int | None = stored_as("tile", default=None)
    single_frames: bool = stored_as("single_frames", default=False)
    config: str | None = stored_as("config", default=None)
    min_size: int | None = stored_as("min_size", default=None)
    max_size: int | None = stored_as("max_size", default=None)
    min_stored_score: float = stored_as("faintest", default=MIN_STORED_SCORE)
    annotation_area: Sequence[float] = stored_as("annotation_area", default=())
    group_by: Sequence[str] = stored_as("group_by", default=())

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise InputError(f"threshold must be in [0, 1], got {self.threshold}")
        if not 0 < self.fps <= MAX_FPS:
            raise InputError(f"fps must be > 0 and <= {MAX_FPS}, got {self.fps}")
        if not (math.isfinite(self.start) and 0 <= self.start < self.stop):
            raise InputError(f"start must be >= 0 and < end ({self.stop} s), got {self.start} s")
        if self.tile and self.tile < MIN_TILE:
            raise InputError(f"tile must be 0 or at least {MIN_TILE} pixels, got {self.tile}")

    @classmethod
    def from_options(cls, options: Options) -> Self:
        settings = from_stored(cls, _get_explicit_options(options))
        return replace(settings, min_stored_score=min(settings.threshold, MIN_STORED_SCORE))

    def merge_options(self, options: Options, directory: Path) -> Self:
        """Return these settings updated by ``options``, which must not invalidate detections."""
        stored, explicit = to_stored(self), _get_explicit_options(options)
        merged = from_stored(type(self), stored | explicit)
        for name in _FIXED_OPTIONS:
            if name in explicit and explicit[name] != stored[name]:
                raise InputError(
                    f"the survey in {directory} was made with {name} {stored[name]}, and cannot "
                    f"continue with {explicit[name]}. Omit that option, or choose another "
                    "output directory"
                )
        if merged.threshold < self.min_stored_score:
            raise InputError(
                f"the survey in {directory} has no detections with a score below "
                f"{self.min_stored_score:g}. For a threshold of {merged.threshold:g}, "
                "survey the footage "
                "into another directory"
            )
        return merged

    def reset_model_options(self, options: Options) -> Self:
        """Return these settings updated by ``options``, for a new model that reads every frame."""
        defaults = {"config": None, "min_size": None, "max_size": None}
        settings = from_stored(
            type(self), to_stored(self) | defaults | _get_explicit_options(options)
        )
        return replace(settings, min_stored_score=min(settings.threshold, MIN_STORED_SCORE))

    @property
    def stop(self) -> float:
        return math.inf if self.end is None else self.end

    def get_reported_labels(self, model: ModelInfo) -> list[int]:
        """Return the labels of ``classes``. The class fish includes all its species."""
        labels = match_classes(self.classes, model.classes)
        if model.classes == list(suim.NAMES.values()):  # SUIM's class codes are accepted too
            by_code = match_classes(self.classes, suim.CLASSES)
            labels = [a if b is None else b for a, b in zip(labels, by_code, strict=True)]
        if None in labels:
            unknown = self.classes[labels.index(None)]
            raise InputError(f"the model has no class {unknown!r}, only {', '.join(model.classes)}")
        return [
            label
            for label in range(len(model.classes))
            if not labels or label in labels or model.get_parent_label(label) in labels
        ]


def get_stored_config_name(config: str | Path) -> str:
    """Return a config's stored name, never an absolute path, which may contain a user name."""
    return Path(config).name if Path(config).expanduser().anchor else str(config)


def _get_explicit_options(options: Options) -> dict[str, Any]:
    values = {name: getattr(options, name, None) for name in get_stored_names(Settings)}
    explicit = {name: value for name, value in values.items() if value is not None}
    if (classes := options.classes) is not None:
        explicit["classes"] = [classes] if isinstance(classes, str) else list(classes)
    if (area := options.annotation_area) is not None:
        explicit["annotation_area"] = list(AnnotationArea.parse(area)) if area else []
    if (columns := options.group_by) is not None:
        names = columns.split(",") if isinstance(columns, str) else columns
        explicit["group_by"] = [name.strip() for name in names if name.strip()]
    if options.config is not None:
        explicit["config"] = get_stored_config_name(options.config)
    for name in explicit.keys() & {"fps", "threshold", "start"}:
        explicit[name] = float(explicit[name])
    return explicit
