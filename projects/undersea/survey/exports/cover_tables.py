"""Write a survey's cover, points and patches, and the class maps of its GeoTIFFs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ...fileio.csv_tables import write_spreadsheet
from ...inference.class_maps import NO_DATA
from ...media.geotiff import write_class_geotiff
from ..cover.points import iterate_point_frames
from ..cover.summary import Cover, CoverAnalysis
from ..frame_classes import NO_CLASS
from ..statistics import Timeline
from ..store import File, Frame
from .csv_tables import write_deployment_table

_COVER_HEADER = ["deployment", "class", "cover", "cover_se", "photos"]
_COVER_HEADER += ["seabed_cover", "seabed_cover_se", "seabed_photos", "checked"]
_COVER_HEADER += ["corrected_cover", "corrected_cover_low", "corrected_cover_high", "point_count"]
_COVER_HEADER += [f"corrected_seabed_cover{suffix}" for suffix in ("", "_low", "_high")]
_PATCH_HEADER = ["deployment", "file", "frame", "class", "area_cm2", "width_cm", "height_cm"]
_PATCH_HEADER += ["x", "y", "map_x", "map_y", "touches_edge"]

_Photo = tuple[Timeline, File, Frame]


def iterate_cover_outputs(
    analysis: CoverAnalysis, timelines: Sequence[Timeline], covers: Sequence[Cover]
) -> Iterator[tuple[str, Callable[[Path], None]]]:
    """Yield the name and the writer of each output that applies to this survey."""
    results = analysis.results
    if covers:
        yield "cover.csv", partial(_write_cover, analysis, covers)
    if any(iterate_point_frames(results)):
        yield "points.csv", partial(_write_points, analysis)
    photos = [
        (timeline, file, frame)
        for timeline in (timelines if results.model.has_cover else ())
        for file, *_ in timeline.deployment.segments
        if not file.is_video
        for frame in results.iterate_frame_metadata(file)
    ]
    if scaled := [photo for photo in photos if results.geometry.get_pixel_size(*photo[1:])]:
        yield "patches.csv", partial(_write_patches, analysis, scaled)
    for _, file, frame in photos:
        if frame.georeference:
            name = f"{file.name}/{frame.index:06}.tif" if file.is_multi_frame else file.name
            yield f"class_maps/{name}", partial(_write_class_map, analysis, file, frame)


def round_values(values: Sequence[float | None] | None, length: int = 3) -> list[float | None]:
    return [None if value is None else round(value, 4) for value in values or [None] * length]


def _write_cover(analysis: CoverAnalysis, covers: Sequence[Cover], path: Path) -> None:
    has_areas = any(cover.area is not None for cover in covers)

    def to_cells(cover: Cover) -> Iterator[object]:
        yield from (cover.timeline.name, cover.name)
        yield from (*round_values(cover.image_cover), *round_values(cover.seabed_cover))
        yield "yes" if cover.corrected else "no"
        yield from (*round_values(cover.corrected), cover.point_count)
        yield from round_values(cover.corrected_seabed)
        yield from round_values([cover.area, cover.surveyed_area]) if has_areas else ()

    header = _COVER_HEADER + ["area_cm2", "surveyed_area_cm2"] * has_areas
    rows = ((cover.timeline, to_cells(cover)) for cover in covers)
    write_deployment_table(analysis.results, path, header, rows)


def _write_points(analysis: CoverAnalysis, path: Path) -> None:
    results, categories = analysis.results, analysis.categories
    class_names = results.annotations.classes.names
    rows = (
        [
            *(file.name, index if file.is_multi_frame else None, point.column, point.row),
            *(point.name, categories.names[categories.get_index(point.name)]),
            "; ".join(class_names[label] for label in labels),
            *(status, change.author, f"{change.time[:19]}Z"),
        ]
        for file, index in iterate_point_frames(results)
        for point, change, labels, status in analysis.points.get_points(file, index)
    )
    header = ["file", "frame", "x", "y", "label", "class", "model_label", "status"]
    write_spreadsheet(path, [*header, "reviewer", "time"], rows)


def _paint_categories(analysis: CoverAnalysis, file: File, frame: Frame) -> np.ndarray:
    """Return a map of a frame's categories. Pixels that do not count are ``NO_DATA``."""
    results, categories = analysis.results, analysis.categories
    table = np.full(256, NO_DATA, np.uint8)
    table[NO_CLASS] = NO_CLASS
    for label, category in np.argwhere(categories.membership[:NO_CLASS]):
        table[label] = category if category in categories.reported else NO_DATA
    classes = results.load_frame_classes(file, results.get_stored_frame(file, frame.index))
    return cv2.LUT(classes.paint_labels(results.geometry.get_window(file, frame)), table)


def _write_class_map(analysis: CoverAnalysis, file: File, frame: Frame, path: Path) -> None:
    assert frame.georeference is not None
    categories, labels = analysis.categories, _paint_categories(analysis, file, frame)
    indices = (index for index in categories.reported if index < categories.model_category_count)
    factors = frame.width / labels.shape[1], frame.height / labels.shape[0]
    names = {index: categories.names[index] for index in indices}
    write_class_geotiff(path, labels, names, NO_DATA, frame.georeference.scale_pixels(*factors))


def _write_patches(analysis: CoverAnalysis, photos: Sequence[_Photo], path: Path) -> None:
    rows = (
        (timeline.deployment.get_values(file), [timeline.name, file.name, *cells])
        for timeline, file, frame in photos
        for cells in _measure_patches(analysis, file, frame)
    )
    write_deployment_table(analysis.results, path, _PATCH_HEADER, rows)


def _measure_patches(analysis: CoverAnalysis, file: File, frame: Frame) -> Iterator[list[object]]:
    """Yield the cells from ``frame`` on for each connected region of a category, largest first."""
    labels, categories = _paint_categories(analysis, file, frame), analysis.categories
    factors = np.divide((frame.width, frame.height), labels.shape[::-1])
    pixel_size = factors * analysis.results.geometry.get_pixel_size(file, frame)
    has_no_data = (labels == NO_DATA).view(np.uint8)
    is_edge = cv2.dilate(has_no_data, np.ones((3, 3), np.uint8), borderValue=[1]).view(bool)
    for category in (index for index in categories.reported if index < NO_CLASS):
        if not (mask := labels == category).any():
            continue
        _, components, stats, centres = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        edge_indices = set(np.unique(components[is_edge]).tolist())
        for index in 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable"):
            *_, width, height, area = stats[index]
            x, y = ((centres[index] + 0.5) * factors).tolist()
            yield [
                frame.index if file.is_multi_frame else None,
                categories.names[category],
                *round_values(
                    np.r_[area * pixel_size.prod(), pixel_size * (width, height)].tolist()
                ),
                *(round(x, 1), round(y, 1)),
                *(frame.georeference.to_map(x, y) if frame.georeference else (None, None)),
                "yes" if index in edge_indices else "no",
            ]
