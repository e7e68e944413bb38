"""Draw random points for the review page, and report the cover that their labels give."""

import random
from functools import cached_property

from ...errors import InputError
from ...formatting import format_time
from ...geometry import Window
from ..annotations import Point, sanitize_class_name
from ..cover.points import Pixel, PointStatus, get_frame_points
from ..cover.summary import CoverAnalysis
from ..image_geometry import is_mosaic
from ..results import Results
from ..statistics import Timeline, build_timelines, load_series
from ..store import File
from .actions import Draft
from .requests import Json, make_image_url, translate_parse_errors

_MAX_DRAWS = 256  # in one image, which may be mostly without data
_CLOSE_UP_FRACTION, _MIN_CLOSE_UP_RADIUS = 0.08, 24  # of an image's short side, and in pixels
_MOSAIC_CONTEXT_RADIUS = 750  # pixels


class PointReview:
    """The point view of one survey.

    The next point is a function of the points so far, so a reviewer cannot pass over a difficult
    one by reloading the page or undoing.
    """

    def __init__(self, results: Results) -> None:
        self._results = results
        self._orders: dict[Timeline, list[tuple[File, int]]] = {}

    @cached_property
    def _analysis(self) -> CoverAnalysis:
        return CoverAnalysis(self._results)

    @cached_property
    def _timelines(self) -> list[Timeline]:
        return build_timelines(self._results, load_series(self._results))

    def describe_deployment(self, deployment_index: int, reviewer: str) -> Json:
        """Return a deployment's cover and next point. The model's class there is not revealed."""
        with translate_parse_errors():
            timeline = self._timelines[deployment_index]
        self._analysis.update_categories()
        covers = self._analysis.compute_cover(timeline, with_areas=False)
        entries = self._analysis.categories.entries.values()
        names = [*self._results.cover_classes.values(), *(entry.label for entry in entries)]
        points = self._draw_points(timeline, reviewer)
        return {
            "names": list(dict.fromkeys([*names, *self._analysis.point_names])),
            "point_count": covers[0].point_count if covers else 0,
            "cover": [
                {"name": item.name, "model": item.image_cover.mean, "corrected": item.corrected}
                for item in covers
            ],
            "point": points[0] if points else None,
            "next_images": [points[1]["close_up"], points[1]["context"]] if points[1:] else [],
        }

    def label_point(self, file: File, frame_index: float, pixel: Pixel, raw_name: str) -> Draft:
        frame, name = (
            self._results.get_stored_frame(file, frame_index),
            sanitize_class_name(raw_name),
        )
        if not (
            frame.is_sampled
            and Window(0, 0, frame.height, frame.width).contains_point(*pixel[::-1])
        ):
            raise InputError(f"{file.name} has no pixel at row {pixel[0]}, column {pixel[1]}")
        key = self._results.annotations.get_key(file, frame_index)
        area = self._results.geometry.get_window(file, frame).box
        point = Point(key, *pixel, name, self._results.model.digest, area)
        return Draft(f"labelled a point {name}", [point])

    def _draw_points(self, timeline: Timeline, reviewer: str) -> list[Json]:
        """Return a point in each of the two images with the fewest, in a fixed random order."""
        results, index = self._results, self._analysis.points
        if timeline not in self._orders:
            frames = [(segment.file, i) for segment, i in timeline.frames if i % 1 == 0]
            random.Random(timeline.name).shuffle(frames)
            self._orders[timeline] = frames

        def count_used_points(frame: tuple[File, int]) -> int:
            has_annotations = frame[1] in results.annotations.states[frame[0]]
            points = index.get_points(*frame) if has_annotations else ()
            return sum(point.status == PointStatus.USED for point in points)

        points: list[Json] = []
        for file, frame_index in sorted(self._orders[timeline], key=count_used_points):
            if results.locations.find_path(file) and (
                pixel := self._draw_pixel(file, frame_index, reviewer)
            ):
                points.append(self._describe_point(file, frame_index, pixel))
                if len(points) == 2:
                    break
        return points

    def _draw_pixel(self, file: File, frame_index: int, reviewer: str) -> Pixel | None:
        """Return a uniformly random pixel that counts. Each reviewer and model has other pixels."""
        results = self._results
        window = results.geometry.get_window(file, results.get_stored_frame(file, frame_index))
        labelled = get_frame_points(results, file, frame_index)
        key = results.annotations.get_key(file, frame_index)
        generator = random.Random(repr((*key, results.model.digest, reviewer, len(labelled))))
        pixels = [
            (
                generator.randrange(window.top, window.bottom),
                generator.randrange(window.left, window.right),
            )
            for _ in range(_MAX_DRAWS)
        ]
        for batch in (pixels[:1], pixels[1:]):  # the first almost always counts
            predictions = self._analysis.points.predict_pixels(file, frame_index, batch)
            for pixel, (_, status) in zip(batch, predictions, strict=True):
                if status == PointStatus.USED and pixel not in labelled:
                    return pixel
        return None

    def _describe_point(self, file: File, frame_index: int, pixel: Pixel) -> Json:
        frame = self._results.get_stored_frame(file, frame_index)
        image = context = Window(0, 0, frame.height, frame.width)

        def crop_around(radius: int) -> Window:
            square = Window.from_origin(pixel[0] - radius, pixel[1] - radius, [2 * radius + 1] * 2)
            return square.intersect(image) or image

        def describe_crop(window: Window) -> Json:
            query = {"box": ",".join(map(str, window.box)), "fps": self._results.settings.fps}
            return {"box": window.box, "url": make_image_url("crop", file, frame_index, **query)}

        side = min(image.shape)
        if is_mosaic(file, frame, self._results.model):
            context, side = (
                crop_around(_MOSAIC_CONTEXT_RADIUS),
                min(side, 2 * _MOSAIC_CONTEXT_RADIUS),
            )
        radius = max(round(_CLOSE_UP_FRACTION * side), _MIN_CLOSE_UP_RADIUS)
        seconds = self._results.get_seconds(file, frame_index)
        return {
            "frame": [file.id, frame_index],
            "row": pixel[0],
            "column": pixel[1],
            "radius": radius,
            "source": file.name if seconds is None else f"{file.name}, {format_time(seconds)}",
            "close_up": describe_crop(crop_around(radius)),
            "context": describe_crop(context),
        }
