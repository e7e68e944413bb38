"""Read the .cpc files of Coral Point Count with Excel extensions (CPCe), one for each image.

The first line has the paths of the code file and the image, and the image's width and height in
CPCe's units, usually 15 to a pixel. Four lines with the corners of the area follow, then the
number of points, a line with the x and y of each point, and a line with the label of each.
"""

import csv
import math
from pathlib import Path

from ...errors import InputError
from ...fileio.text import read_lines, require_max_size
from .point_lists import PointFile, PointList, RawPoint

SUFFIX = ".cpc"
_COUNT_LINE = 5
_MAX_BYTES = 10_000_000


def read_file(path: Path) -> PointFile:
    require_max_size(path, _MAX_BYTES)
    text_lines, start = read_lines(path), _COUNT_LINE + 1
    try:
        lines = [[cell.strip() for cell in cells] for cells in csv.reader(text_lines)]
        _, image_name, width, height, *_ = lines[0]
        extent, count = (float(height), float(width)), int(lines[_COUNT_LINE][0])
        if not (all(0 < side < math.inf for side in extent) and 0 <= count <= len(lines)):
            raise ValueError(f"invalid extent {extent} or count {count}")
        points = []
        for index in range(count):
            (x, y), name = lines[start + index], lines[start + count + index][1]
            row, column = (str(round(float(text))) for text in (y, x))
            points.append(RawPoint(row, column, name, f"point {index + 1} of {path.name}"))
    except (IndexError, OverflowError, ValueError, csv.Error) as error:
        raise InputError(f"{path} is not a CPCe file, or is truncated") from error
    labelled = [point for point in points if point.class_name]
    lists = [PointList(path, image_name, labelled, extent)] if labelled else []
    return PointFile(lists, count - len(labelled))
