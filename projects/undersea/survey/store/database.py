"""Read and write the store's SQLite file."""

import json
import os
import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from ...geometry import Polygons
from ...inference import ModelInfo
from ...inference.detection import EMPTY_MASK, Detection
from ...media.exif import CaptureInfo
from ...media.geotiff import Georeference
from ...serialization import from_stored, to_stored
from ..options import Settings
from .records import AnnotationRow, ChangeRow, File, FileState, FileType, Frame

COMMIT_PERIOD = 1.0  # seconds of work that a killed process may lose
EXPORT_SETTINGS_PROPERTY = "editions"
_MAX_FRAME_INDEX = 2**62


class Store:
    """An open store. Changes persist after the next :meth:`commit`. See ``schema.sql``."""

    def __init__(self, directory: Path, connection: sqlite3.Connection) -> None:
        self.directory, self.connection = directory, connection

    def commit(self) -> None:
        self.connection.commit()

    def get_property(self, name: str) -> Any:
        """Return a property of the survey, or ``None``."""
        text = self._select_value("SELECT json FROM properties WHERE name = ?", name)
        return None if text is None else json.loads(text)

    def set_property(self, name: str, value: Any) -> None:
        if json.loads(text := json.dumps(value)) != self.get_property(name):
            self._execute("INSERT OR REPLACE INTO properties VALUES (?, ?)", name, text)
            if name != "is_exported":
                self.mark_dirty()

    def mark_dirty(self) -> None:
        """Record that the exported tables are out of date."""
        self.set_property("is_exported", False)

    @property
    def settings(self) -> Settings:
        return from_stored(Settings, self.get_property("settings"))

    @property
    def model(self) -> ModelInfo:
        return from_stored(ModelInfo, self.get_property("model"))

    def save_metadata(self, settings: Settings, model: ModelInfo) -> None:
        self.set_property("settings", to_stored(settings))
        self.set_property("model", to_stored(model))

    def delete_model_output(self) -> None:
        """Delete every frame with its detections, so that another model can read the files."""
        for table in ("detections", "frame_images", "lost_frames", "frames"):
            self._execute(f"DELETE FROM {table}")
        for file in self.get_files():
            if file.kind != FileType.OTHER and file.state != FileState.REPLACED:
                file.state, file.problem, file.completed_spans = FileState.PENDING, None, []
                self.save_file(file)
        self._execute("UPDATE drawings SET signature = 'outdated'")  # class maps are not hashed
        self.set_property(EXPORT_SETTINGS_PROPERTY, [])
        self.mark_dirty()

    # Files

    def get_input_names(self) -> dict[int, str]:
        return dict(self._execute("SELECT id, name FROM inputs ORDER BY id"))

    def get_directory_ids(self) -> dict[int, int]:
        """Map each input id to the id of the first input in the same parent directory."""
        return dict(self._execute("SELECT id, coalesce(home, id) FROM inputs"))

    def add_input(self, name: str, directory_id: int | None = None) -> int:
        query = "INSERT INTO inputs VALUES (NULL, ?, ?)"
        return self._execute(query, name, directory_id).lastrowid or 0

    def rename_input(self, input_id: int, name: str) -> None:
        self._execute("UPDATE inputs SET name = ? WHERE id = ?", name, input_id)

    def get_files(self) -> list[File]:
        return [
            File(
                id=row["id"],
                input_id=row["input"],
                path=os.fsdecode(row["path"]),
                kind=FileType(row["kind"]),
                state=FileState(row["state"]),
                size=row["size"],
                mtime_ns=row["modified"],
                fingerprint=row["fingerprint"],
                problem=row["problem"],
                page_count=row["pages"],
                duration=row["duration"],
                clock_start=row["clock_start"],
                completed_spans=json.loads(row["done_spans"]),
            )
            for row in self._select_named_rows("SELECT * FROM files")
        ]

    def save_file(self, file: File) -> None:
        """Insert ``file`` and assign its id if that is 0. Otherwise update it."""
        row = (
            file.id or None,
            file.input_id,
            os.fsencode(file.path),
            file.kind,
            file.state,
            file.size,
        )
        status = file.mtime_ns, file.fingerprint, file.problem, file.page_count
        timing = file.duration, file.clock_start, json.dumps(file.completed_spans)
        query = f"INSERT OR REPLACE INTO files VALUES ({_make_placeholders(13)})"
        file.id = self._execute(query, *row, *status, *timing).lastrowid or 0

    def remove_file(self, file: File) -> None:
        """Delete a file that has no stored frames."""
        self._execute("DELETE FROM lost_frames WHERE file = ?", file.id)
        self._execute("DELETE FROM files WHERE id = ?", file.id)

    # Frames

    def count_frames(self, file: File) -> int:
        return self._select_value("SELECT count(*) FROM frames WHERE file = ?", file.id)

    def get_processed_indices(self, file: File) -> frozenset[int]:
        """Return the indices of the frames that are stored or recorded as corrupt."""
        stored = self._select_column("SELECT number FROM frames WHERE file = ?", file.id)
        return frozenset([*stored, *self.get_corrupt_indices(file)])

    def has_frame(self, file: File, frame_index: int) -> bool:
        query = "SELECT 1 FROM frames WHERE file = ? AND number = ?"
        return bool(self._select_value(query, file.id, frame_index))

    def add_frame(
        self, file: File, frame: Frame, class_map: bytes | None = None, preview: bytes | None = None
    ) -> None:
        key = file.id, frame.index
        capture = frame.capture.timestamp, frame.capture.latitude, frame.capture.longitude
        row = *key, frame.height, frame.width, frame.index_in_video, *capture
        results = (
            json.dumps(frame.cover),
            frame.is_saturated,
            frame.opaque_pixel_count,
            *frame.shift,
            frame.georeference and json.dumps(frame.georeference.to_json()),
        )
        self._execute(f"INSERT INTO frames VALUES ({_make_placeholders(14)})", *row, *results)
        if class_map or preview:
            self._execute("INSERT INTO frame_images VALUES (?, ?, ?, ?)", *key, class_map, preview)
        self.connection.executemany(
            f"INSERT INTO detections VALUES (NULL, {_make_placeholders(15)})",
            ((*key, *_to_row(detection)) for detection in frame.detections),
        )

    def add_corrupt_frame(self, file: File, frame_index: int) -> None:
        self._execute("INSERT INTO lost_frames VALUES (?, ?)", file.id, frame_index)

    def get_corrupt_indices(self, file: File) -> list[int]:
        query = "SELECT number FROM lost_frames WHERE file = ? ORDER BY number"
        return self._select_column(query, file.id)

    def iterate_frames(
        self,
        file: File,
        min_score: float = 0,
        with_masks: bool = True,
        first: int = 0,
        last: int = _MAX_FRAME_INDEX,
    ) -> Iterator[Frame]:
        """Yield a file's frames in order, each with its detections in the model's order."""
        where = "WHERE file = ? AND number BETWEEN ? AND ?"
        masks = "outlines, run_lengths" if with_masks else "'', NULL"
        query = (
            f"SELECT number, label, score, x1, y1, x2, y2, {masks}, area, id, model_score, "
            f"contrast, track, colour FROM detections {where} AND score >= ? ORDER BY number, id"
        )
        groups = groupby(self._execute(query, file.id, first, last, min_score), itemgetter(0))
        group = next(groups, None)
        query = f"SELECT * FROM frames {where} ORDER BY number"
        for frame in map(_to_frame, self._select_named_rows(query, file.id, first, last)):
            if group is not None and group[0] == frame.index:
                # By position, since named columns and keywords are too slow for millions of rows.
                frame.detections = [
                    Detection._make((*row[1:3], row[3:7], EMPTY_MASK, Polygons(row[7]), *row[8:]))
                    for row in group[1]
                ]
                group = next(groups, None)
            yield frame

    def get_last_detection_id(self) -> int:
        return self._select_value("SELECT max(id) FROM detections") or 0

    def update_detections(
        self, column: Literal["score", "track", "label"], updates: Iterable[tuple[float, int]]
    ) -> None:
        """Set ``column`` from pairs of a value and a detection id. ``updates`` may read frames."""
        self.connection.executemany(
            f"UPDATE detections SET {column} = ? WHERE id = ?", list(updates)
        )

    def get_track_indices(self, file: File, track_id: int) -> list[int]:
        query = "SELECT number FROM detections WHERE file = ? AND track = ?"
        return self._select_column(query, file.id, track_id)

    def find_best_detection(
        self, file: File, labels: list[int], first: int, end: float
    ) -> tuple[float, int] | None:
        """Return the highest score of ``labels`` in frames [first, end), and its frame index."""
        placeholders = _make_placeholders(len(labels))
        where = f"file = ? AND number >= ? AND number < ? AND label IN ({placeholders})"
        query = f"SELECT score, number FROM detections WHERE {where} ORDER BY score DESC LIMIT 1"
        return self._execute(query, file.id, first, end, *labels).fetchone()

    def get_class_map(self, file: File, frame_index: int) -> bytes | None:
        query = "SELECT class_map FROM frame_images WHERE file = ? AND number = ?"
        return self._select_value(query, file.id, frame_index)

    def get_preview(self, file: File, frame_index: int) -> bytes | None:
        query = "SELECT preview FROM frame_images WHERE file = ? AND number = ?"
        return self._select_value(query, file.id, frame_index)

    def get_preview_indices(self, file: File) -> list[int]:
        query = "SELECT number FROM frame_images WHERE file = ? AND length(preview) ORDER BY number"
        return self._select_column(query, file.id)

    # Annotations

    def get_changes(self, with_annotations: bool = True) -> list[ChangeRow]:
        """Return the changes and their undos, in the order in which they arrived."""
        query = "SELECT id, time, author, summary, target, is_undo FROM changes ORDER BY number"
        rows = {row[0]: ChangeRow._make((*row[:4], [], *row[4:])) for row in self._execute(query)}
        query = "SELECT change, kind, content, position, json FROM annotations ORDER BY rowid"
        for change_id, *key, text in self._execute(query) if with_annotations else ():
            if change_id in rows:  # else another process has just added it
                rows[change_id].annotations.append(AnnotationRow._make((*key, json.loads(text))))
        return list(rows.values())

    def count_changes(self) -> int:
        return self._select_value("SELECT max(number) FROM changes") or 0

    def commit_change(self, row: ChangeRow) -> ChangeRow:
        """Give a change an id and a time, and commit it.

        The time is later than that of every stored change, even if a colleague's clock was ahead.
        """
        now = datetime.now(UTC)
        if latest := self._select_value("SELECT max(time) FROM changes"):
            now = max(now, datetime.fromisoformat(latest) + timedelta(microseconds=1))
        row = row._replace(id=uuid.uuid4().hex, time=now.isoformat(timespec="microseconds"))
        with self.connection:  # commits, or rolls back if the disk is full
            self.add_changes([row])
        return row

    def add_changes(self, rows: Iterable[ChangeRow]) -> None:
        for row in rows:
            values = row.id, row.time, row.author, row.summary, row.target, row.is_undo
            self._execute("INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?, ?)", *values)
            self.connection.executemany(
                "INSERT INTO annotations VALUES (?, ?, ?, ?, ?, ?)",
                (
                    (row.id, ordinal, item.kind, item.content, item.position, json.dumps(item.data))
                    for ordinal, item in enumerate(row.annotations)
                ),
            )
        self.mark_dirty()

    def get_annotated_contents(self) -> set[str]:
        return set(self._select_column("SELECT DISTINCT content FROM annotations"))

    def get_pixel_digests(self) -> dict[str, str]:
        """Return the hash of the decoded pixels of some photos, by their content keys."""
        return dict(self._execute("SELECT content, digest FROM pixel_digests"))

    def add_pixel_digests(self, digests: Mapping[str, str]) -> None:
        query = "INSERT OR IGNORE INTO pixel_digests VALUES (?, ?)"
        self.connection.executemany(query, digests.items())

    def get_frame_rates(self) -> dict[str, float]:
        """Return the native frame rate of some videos, by their content keys."""
        return dict(self._execute("SELECT content, rate FROM frame_rates"))

    def add_frame_rates(self, rates: Mapping[str, float]) -> None:
        query = "INSERT OR IGNORE INTO frame_rates VALUES (?, ?)"
        self.connection.executemany(query, rates.items())

    def get_embeddings(self) -> dict[str, bytes]:
        return dict(self._execute("SELECT key, vector FROM embeddings"))

    def add_embeddings(self, vectors: Mapping[str, bytes]) -> None:
        query = "INSERT OR IGNORE INTO embeddings VALUES (?, ?)"
        self.connection.executemany(query, vectors.items())

    def get_data_version(self) -> int:
        """Return a number that changes whenever another connection writes to the store."""
        return self._select_value("PRAGMA data_version")

    def get_input_digest(self) -> int:
        """Return a hash that changes with the files, settings or frames, but not with an export."""
        queries = [
            "SELECT * FROM files",
            "SELECT * FROM inputs",
            "SELECT count(*) FROM frames",
            "SELECT * FROM properties "
            f"WHERE name NOT IN ('is_exported', '{EXPORT_SETTINGS_PROPERTY}')",
        ]
        return hash(tuple(row for query in queries for row in self._execute(query)))

    # Exported tables and images

    def get_table_digests(self) -> list[tuple[str, str]]:
        return self._execute("SELECT name, digest FROM tables").fetchall()

    def add_table_digest(self, name: str, digest: str) -> None:
        self._execute("INSERT OR IGNORE INTO tables VALUES (?, ?)", name, digest)

    def delete_table_digests(self, name: str, except_digest: str = "") -> None:
        self._execute("DELETE FROM tables WHERE name = ? AND digest != ?", name, except_digest)

    def get_image_signatures(self) -> dict[str, str]:
        """Return the signature of each exported image, by its name."""
        return dict(self._execute("SELECT name, signature FROM drawings"))

    def find_images_by_signature(self, signature: str) -> list[str]:
        """Return the names of the exported images that have ``signature``."""
        return self._select_column("SELECT name FROM drawings WHERE signature = ?", signature)

    def set_image_signature(self, name: str, signature: str) -> None:
        self._execute("INSERT OR REPLACE INTO drawings VALUES (?, ?)", name, signature)

    def delete_image_signature(self, name: str) -> None:
        self._execute("DELETE FROM drawings WHERE name = ?", name)

    def _execute(self, query: str, *values: object) -> sqlite3.Cursor:
        return self.connection.execute(query, values)

    def _select_named_rows(self, query: str, *values: object) -> sqlite3.Cursor:
        cursor = self._execute(query, *values)
        cursor.row_factory = sqlite3.Row
        return cursor

    def _select_column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self._execute(query, *values)]

    def _select_value(self, query: str, *values: object) -> Any:
        row = self._execute(query, *values).fetchone()
        return None if row is None else row[0]


def _to_row(detection: Detection) -> tuple[object, ...]:
    """Return the columns of the table ``detections``, from ``label`` on."""
    scores = detection.score, detection.model_score
    properties = detection.area, detection.contrast, detection.track
    mask = detection.polygons.text, detection.rle_counts
    return detection.label, *scores, *properties, *detection.box, detection.colour, *mask


def _to_frame(row: sqlite3.Row) -> Frame:
    return Frame(
        index=row["number"],
        height=row["height"],
        width=row["width"],
        index_in_video=row["index_in_video"],
        capture=CaptureInfo(
            timestamp=row["taken"], latitude=row["latitude"], longitude=row["longitude"]
        ),
        cover={int(label): percent for label, percent in json.loads(row["cover"]).items()},
        is_saturated=bool(row["is_saturated"]),
        opaque_pixel_count=row["opaque_pixels"],
        shift=(row["shift_x"], row["shift_y"]),
        georeference=row["georeference"]
        and Georeference.from_json(json.loads(row["georeference"])),
    )


def _make_placeholders(count: int) -> str:
    return ", ".join("?" * count)
