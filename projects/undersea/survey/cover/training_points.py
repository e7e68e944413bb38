"""Convert a survey's points to a data set, for training and evaluation."""

from contextlib import closing

from ...labels import LabelledData, LabelType
from ...labels.formats.point_lists import add_point_classes, make_point_record
from ...labels.validation import validate_records
from ...media.visualization import write_jpeg
from ..frame_cache import FrameCache
from ..results import Results
from .points import get_frame_points, iterate_point_frames


def read_survey_points(results: Results) -> LabelledData | None:
    """Return the points inside the annotation areas, or ``None`` if there is none."""
    images = []
    for file, index in iterate_point_frames(results):
        frame = results.get_stored_frame(file, index)
        window = results.geometry.get_window(file, frame)
        labels = get_frame_points(results, file, index).items()
        points = {
            (y, x): point.name for (y, x), (_, point) in labels if window.contains_point(x, y)
        }
        images += [(file, index, (frame.height, frame.width), points)] if points else []
    if not images:
        return None

    data = LabelledData(results.directory, "a survey's points", LabelType.POINTS)
    class_labels = add_point_classes(data, (name for *_, item in images for name in item.values()))
    with closing(FrameCache(results.locations, results.settings.fps)) as frame_cache:
        for file, index, size, points in images:
            path = results.locations.get_path(file)
            with data.catch_problem("train", path):
                if file.is_multi_frame:  # with these names, the frames are read as one video
                    directory = data.get_temporary_directory(results.directory / f"video{file.id}")
                    path = directory / f"frame{index:09}.jpg"
                    write_jpeg(frame_cache.read_image(file, index), path, quality=95)
                record = make_point_record(data, path, size, points, class_labels)
                # A photo's path relative to the survey could contain a user name.
                record |= {} if file.is_multi_frame else {"image_id": file.name}
                data.splits["train"].append(record)
    validate_records(data)
    data.drop_empty_splits()
    return data
