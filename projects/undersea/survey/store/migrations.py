"""Upgrade a store's format. ``schema.sql`` is format 1, and each step here adds 1."""

import sqlite3
from collections.abc import Callable

from .migration_0_2 import convert_corrections

_ANNOTATION_TABLES = (
    # What people did, in the order of arrival. Rows are never updated or deleted, so merging two
    # surveys is a union. An undo or a redo is a row with a `target`.
    """CREATE TABLE changes (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        time TEXT NOT NULL,
        author TEXT NOT NULL,
        summary TEXT NOT NULL,
        target TEXT REFERENCES changes (id),
        is_undo INTEGER NOT NULL
    )""",
    "CREATE INDEX changes_by_time ON changes (time)",
    # `content` and `position` are a `FrameKey`. `change` and `ordinal` are the unique id.
    """CREATE TABLE annotations (
        change TEXT NOT NULL REFERENCES changes (id),
        ordinal INTEGER NOT NULL,
        kind TEXT NOT NULL,
        content TEXT NOT NULL,
        position INTEGER NOT NULL,
        json TEXT NOT NULL,
        UNIQUE (change, ordinal)
    )""",
    "CREATE INDEX annotations_by_content ON annotations (content)",
    "CREATE TABLE pixel_digests (content TEXT PRIMARY KEY, digest TEXT NOT NULL)",
    "CREATE TABLE frame_rates (content TEXT PRIMARY KEY, rate REAL NOT NULL)",
    # A cache of the features of animals, for the review's suggestions.
    "CREATE TABLE embeddings (key TEXT PRIMARY KEY, vector BLOB NOT NULL)",
)


def _add_annotation_layer(connection: sqlite3.Connection) -> None:
    for statement in _ANNOTATION_TABLES:
        connection.execute(statement)
    convert_corrections(connection)
    connection.execute("DROP TABLE corrections")


def _add_georeferences(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE frames ADD COLUMN georeference TEXT")


_STEPS: list[Callable[[sqlite3.Connection], None]] = [_add_annotation_layer, _add_georeferences]

FORMAT_VERSION = 1 + len(_STEPS)


def get_format_version(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]


def upgrade_format(connection: sqlite3.Connection) -> None:
    """Run the remaining steps in one transaction."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for step in _STEPS[get_format_version(connection) - 1 :]:
            step(connection)
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
