-- A survey's store. It contains no directory name above an input, so that it can be shared.
-- This is format 1. migrations.py adds the annotation layer, which replaces `corrections`.
PRAGMA user_version = 1;

CREATE TABLE properties (name TEXT PRIMARY KEY, json TEXT NOT NULL);

-- The files and directories that the user passed.
CREATE TABLE inputs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    home INTEGER REFERENCES inputs  -- the first input in the same parent directory
);

CREATE TABLE files (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    input INTEGER NOT NULL REFERENCES inputs,
    path BLOB NOT NULL,  -- relative to its input, and empty if the file is the input
    kind TEXT NOT NULL,
    state TEXT NOT NULL,
    size INTEGER NOT NULL,
    modified INTEGER NOT NULL,
    fingerprint TEXT,
    problem TEXT,
    pages INTEGER NOT NULL,
    duration REAL,
    clock_start REAL,
    done_spans TEXT NOT NULL
);

-- Photos, pages of TIFFs, and sampled frames of video.
CREATE TABLE frames (
    file INTEGER NOT NULL REFERENCES files,
    number INTEGER NOT NULL,
    height INTEGER NOT NULL,
    width INTEGER NOT NULL,
    index_in_video INTEGER,
    taken TEXT,
    latitude REAL,
    longitude REAL,
    cover TEXT,
    is_saturated INTEGER NOT NULL,
    opaque_pixels INTEGER,
    shift_x REAL NOT NULL,
    shift_y REAL NOT NULL,
    PRIMARY KEY (file, number)
) WITHOUT ROWID;

-- The samples of a video that are corrupt and cannot be decoded.
CREATE TABLE lost_frames (
    file INTEGER NOT NULL REFERENCES files,
    number INTEGER NOT NULL,
    PRIMARY KEY (file, number)
) WITHOUT ROWID;

-- Class maps as PNG, and for a few frames of each video a small copy as JPEG.
CREATE TABLE frame_images (
    file INTEGER NOT NULL REFERENCES files,
    number INTEGER NOT NULL,
    class_map BLOB,
    preview BLOB,
    UNIQUE (file, number)
);

CREATE TABLE detections (
    id INTEGER PRIMARY KEY,
    file INTEGER NOT NULL REFERENCES files,
    number INTEGER NOT NULL,
    label INTEGER NOT NULL,
    score REAL NOT NULL,
    model_score REAL NOT NULL,
    area INTEGER NOT NULL,
    contrast REAL,
    track INTEGER,
    x1 REAL NOT NULL,
    y1 REAL NOT NULL,
    x2 REAL NOT NULL,
    y2 REAL NOT NULL,
    colour INTEGER,
    outlines TEXT NOT NULL,
    run_lengths TEXT
);
CREATE INDEX detections_by_frame ON detections (file, number);
CREATE INDEX detections_by_track ON detections (file, track) WHERE track IS NOT NULL;

-- The reviewers' changes, in order. An undone change keeps its row.
CREATE TABLE corrections (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time TEXT NOT NULL,
    reviewer TEXT NOT NULL,
    change TEXT NOT NULL,
    undone TEXT
);

-- Exported files: each table's digests, and a signature of each image's content.
CREATE TABLE tables (name TEXT NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (name, digest));
CREATE TABLE drawings (name TEXT PRIMARY KEY, signature TEXT NOT NULL);
CREATE INDEX drawings_by_signature ON drawings (signature);
