"""Convert the corrections of release 0.2, which refer to detection ids, into annotations.

This writes format 2 literally, so that it does not depend on the current record classes.
"""

import hashlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from ...geometry import compute_box_ious

_IDS_PER_CHANGE = 2**24  # an added detection had a negative id, derived from that of its change
_MIN_NEIGHBOUR_IOU = 0.15

_Frame = tuple[int, int]  # file id, frame index
_Row = tuple[str, _Frame, dict[str, Any]]  # an annotation's kind, frame and data


@dataclass
class _Object:
    shape: list[Any]  # name, box, polygons, area, score, track, is_outlined
    is_individual: bool
    is_accepted: bool | None = None  # False if it is deleted


def convert_corrections(connection: sqlite3.Connection) -> None:
    """Fill ``changes`` and ``annotations``. Copies of one survey get the same change ids."""
    corrections = connection.execute("SELECT * FROM corrections ORDER BY id").fetchall()
    if not corrections:
        return
    converter, time = _Converter(connection), datetime.min.replace(tzinfo=UTC)
    annotations: dict[str, list[_Row]] = {}
    for number, timestamp, author, text, undo_timestamp in corrections:
        change_id, change = _hash_values(number, timestamp, author, text), json.loads(text)
        # The times had no fraction, and now determine the order.
        time = max(datetime.fromisoformat(timestamp), time + timedelta(microseconds=1))
        rows: list[tuple[Any, ...]] = [(change_id, time, change["summary"], None, False)]
        if undo_timestamp is not None:
            undo_time = datetime.fromisoformat(undo_timestamp)
            rows.append(
                (_hash_values(change_id, undo_timestamp), undo_time, "undo", change_id, True)
            )
        for row_id, row_time, *rest in rows:
            values = row_id, row_time.isoformat(timespec="microseconds"), author, *rest
            connection.execute("INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?, ?)", values)
        annotations[change_id] = converter.convert(number, change_id, change, not undo_timestamp)
    converter.finish_confirmations()
    connection.executemany(
        "INSERT INTO annotations VALUES (?, ?, ?, ?, ?, ?)",
        (
            (change_id, ordinal, kind, *converter.get_key(frame), json.dumps(data))
            for change_id, items in annotations.items()
            for ordinal, (kind, frame, data) in enumerate(items)
        ),
    )


class _Converter:
    """Replays the corrections as release 0.2 did, to know each object's name and box."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        properties = dict(connection.execute("SELECT name, json FROM properties"))
        self.model, self.settings = (json.loads(properties[key]) for key in ("model", "settings"))
        query = "SELECT id, kind, coalesce(fingerprint, id || ':' || size) FROM files"
        self.files = {file_id: rest for file_id, *rest in connection.execute(query)}
        self.objects: dict[_Frame, dict[int, _Object]] = {}
        self.change_ids: dict[_Frame, list[str]] = defaultdict(list)
        self.confirmations: dict[_Frame, list[tuple[str, dict[str, Any]]]] = defaultdict(list)

    def get_key(self, frame: _Frame) -> tuple[str, int]:
        kind, content = self.files[frame[0]]
        return content, round(1000 * frame[1] / self.settings["fps"]) if kind == "video" else frame[
            1
        ]

    def convert(self, number: int, change_id: str, change: Any, is_active: bool) -> list[_Row]:
        change = defaultdict(list, change)
        rows = list(self._convert_edits(number, change_id, change, is_active))
        for frame in map(tuple, change["confirmed"]):
            objects = self._get_objects(frame)
            keys = (key for key in change["accepted"] if tuple(key[:2]) == frame)
            data = {
                "animals": [objects[key[2]].shape for key in keys if key[2] in objects],
                "hidden": [self.model["classes"][label] for label in change["unseen"]],
                "basis": list(self.change_ids[frame]),
            }
            rows.append(("confirm", frame, data))
            if is_active:
                self.confirmations[frame].append((change_id, data))
        for frame in {frame for _, frame, _ in rows} if is_active else ():
            self.change_ids[frame].append(change_id)
        return rows

    def finish_confirmations(self) -> None:
        """Give each frame's last confirmation its final content: later edits did not reopen it."""
        for frame, confirmations in self.confirmations.items():
            change_id, data = confirmations[-1]
            hidden = set.intersection(*(set(item["hidden"]) for _, item in confirmations))
            objects = (item for item in self.objects[frame].values() if item.is_individual)
            data["animals"] = [
                item.shape for item in objects if item.is_accepted and item.shape[0] not in hidden
            ]
            data["hidden"] = sorted(hidden)
            data["basis"] = [item for item in self.change_ids[frame] if item != change_id]

    def _convert_edits(
        self, number: int, change_id: str, change: Any, is_active: bool
    ) -> Iterator[_Row]:
        confirmed = set(map(tuple, change["confirmed"]))
        edits = [("delete", key, None) for key in change["deleted"]]
        edits += [("name", key, name) for key, name in change["named"]]
        edits += [("accept", key, None) for key in change["accepted"]]
        for kind, (file_id, index, object_id), name in edits:
            frame = file_id, index
            if (item := self._get_objects(frame).get(object_id)) is None:
                continue  # its addition was undone
            if kind != "accept" or frame not in confirmed or not item.is_individual:
                yield kind, frame, self._describe_edit(frame, item, kind, name)
            if is_active and name is not None:
                item.shape = [name, *item.shape[1:]]
            elif is_active:
                item.is_accepted = kind == "accept"
        for ordinal, (file_id, index, name, box, rings, area, track) in enumerate(change["added"]):
            track_id = -int(change_id[:8], 16) * 2**16 - track
            item = _Object([name, box, rings, area, 1.0, track_id, False], True, True)
            yield "add", (file_id, index), self._describe_edit((file_id, index), item, "add", None)
            if is_active:
                self.objects[file_id, index][-number * _IDS_PER_CHANGE - ordinal] = item

    def _describe_edit(self, frame: _Frame, item: _Object, kind: str, name: str | None) -> Any:
        threshold, box = self.settings["threshold"], item.shape[1]
        boxes = [
            other.shape[1]
            for other in self._get_objects(frame).values()
            if other is not item
            and (other.shape[4] >= threshold if other.is_accepted is None else other.is_accepted)
        ]
        pairs = zip(boxes, compute_box_ious(box, boxes)[0], strict=True)
        return {
            "target": item.shape if kind in ("add", "accept") else item.shape[:2],
            "neighbours": [other for other, iou in pairs if iou >= _MIN_NEIGHBOUR_IOU],
            "result": name and [name, box],
        }

    def _get_objects(self, frame: _Frame) -> dict[int, _Object]:
        if frame not in self.objects:
            model, self.objects[frame] = self.model, {}
            columns = "id, label, outlines, area, score, x1, y1, x2, y2"
            query = f"SELECT {columns} FROM detections WHERE file = ? AND number = ? ORDER BY id"
            for object_id, label, rings, area, score, *box in self.connection.execute(query, frame):
                is_object = label < model["object_classes"] or label in model.get("species", ())
                shape = [model["classes"][label], box, rings, area, score, None, False]
                is_individual = is_object and label not in model["cover_classes"]
                self.objects[frame][object_id] = _Object(shape, is_individual)
        return self.objects[frame]


def _hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
