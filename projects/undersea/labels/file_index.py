"""Index the files of a data set, and infer their splits from their names."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from urllib.parse import unquote

from ..fileio.directories import OLD_STORE_FILE, SETTINGS_FILE, STORE_FILE
from ..fileio.paths import PHOTO_SUFFIXES, normalize_path, walk_files

CHECK_FILES = SHEET_FILE, PROBLEMS_FILE = "labels.jpg", "problems.csv"  # of `undersea check`

_SPLIT_NAME = re.compile(
    r"(?<![a-z])((?P<train>train(ing|val)?)|(?P<val>val(id|idation)?)|(?P<test>test(ing)?))"
    r"(?:[ ]?(?:set|data|images))?(?![a-z])"
)
# Words that can accompany a split's name without making it the name of a site or a project.
_GENERIC_WORDS = re.compile(
    r"annotations?|instances|labels?|masks?|images?|imgs?|crops|coco|yolo|obj|data|set|split|val|"
    r"json|txt|default|(?<!\d)20\d\d(?!\d)|[\W_]"
)
_SURVEY_DIRECTORIES = ("overlays", "maxn", "edited")  # with overlay images and superseded tables


def split_path(raw_path: str) -> list[str]:
    """Return the components of a path that was written on any operating system."""
    return [name for name in re.split(r"[\\/]", raw_path.strip()) if name not in ("", ".")]


def parse_split(names: Iterable[str]) -> str | None:
    """Return the first split that occurs in ``names``. "Val Verde" is a site, and not a split."""
    for name in map(str.casefold, names):
        if match := _SPLIT_NAME.fullmatch(name) if " " in name else _SPLIT_NAME.search(name):
            return next(split for split, text in match.groupdict().items() if text)
    return None


def make_key(name: str | Path) -> str:
    """Return the lookup key of a path, which also undoes Label Studio's percent-encoding."""
    return normalize_path(unquote(str(name)))


class FileIndex:
    """The files under ``root``, listed once, with case-insensitive lookup as on Windows and macOS.

    Attributes:
        ambiguous_test_names: names that contain "test", but are treated as names of sites.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = list(walk_files(root, self._select_generated_files))
        self.images = self.filter_by_suffix(PHOTO_SUFFIXES)
        self._files_by_key: dict[str, list[Path]] = defaultdict(list)
        for path in self.files:
            self._files_by_key[make_key(path)].append(path)
        directories = {path.parent for path in self.files}
        names = {name for directory in directories for name in directory.parts[len(root.parts) :]}
        names |= {path.stem for path in self.filter_by_suffix({".csv", ".json", ".xlsx", ".xml"})}
        self._splits_by_qualifier: dict[str, set[str | None]] = defaultdict(set)
        for name in names:
            self._splits_by_qualifier[_extract_qualifier(name)].add(parse_split([name]))
        self._has_train = any("train" in splits for splits in self._splits_by_qualifier.values())
        self.ambiguous_test_names = sorted(
            name for name in names if parse_split([name]) and not self.get_name_split(name)
        )

    def filter_by_suffix(self, suffixes: Collection[str]) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def find(self, path: Path) -> Path | None:
        """Return the existing file that ``path`` refers to, which may be outside ``root``."""
        path = Path(os.path.normpath(path))
        if len(matches := self._files_by_key.get(make_key(path), [])) == 1:
            return matches[0]
        return path if os.path.isfile(path) else None  # noqa: PTH113 (accepts invalid names)

    def get_directory_split(self, directory: Path) -> str | None:
        """Return the split that names ``directory``, or else its nearest ancestor."""
        names = reversed(directory.parts[len(self.root.parts) :])
        return next(filter(None, map(self.get_name_split, names)), None)

    def get_file_split(self, label_file: Path) -> str | None:
        return self.get_name_split(label_file.stem) or self.get_directory_split(label_file.parent)

    def get_name_split(self, name: str) -> str | None:
        """Return the split of a name. "pool_test" needs a "pool_train" or "pool_val" to count."""
        split, qualifier = parse_split([name]), _extract_qualifier(name)
        has_sibling = bool(self._splits_by_qualifier.get(qualifier, set()) - {"test", None})
        follows_train = self._has_train and name.casefold().startswith("test")
        return split if split != "test" or not qualifier or has_sibling or follows_train else None

    def _select_generated_files(self, directory: Path, names: Collection[str]) -> Collection[str]:
        """Return the ``names`` to skip: our commands' outputs under the root, and overlays."""
        is_survey = STORE_FILE in names or OLD_STORE_FILE in names
        is_run = SETTINGS_FILE in names or {"scores.json", "predictions.jpg"} <= set(names)
        is_check = set(names) <= set(CHECK_FILES)
        if directory != self.root and (is_survey or is_run or is_check):
            return names
        # A copy of a release 0.1 survey may lack its store, which was a hidden file.
        is_survey_copy = {"report.html", "counts.csv", "overlays"} <= set(names)
        return _SURVEY_DIRECTORIES if is_survey or is_survey_copy else ()


def _extract_qualifier(name: str) -> str:
    """Return ``name`` without split names and generic words: "pool" for "pool_test_2023"."""
    return _GENERIC_WORDS.sub("", _SPLIT_NAME.sub("", name.casefold()))
