"""Resolve the image paths in label files, which are often relative, stale or only a name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..fileio.paths import PHOTO_SUFFIXES, normalize_path
from .dataset import LabelledData
from .file_index import FileIndex, make_key, split_path
from .records import Record

_IMAGE_DIRECTORIES = {"images", "image", "img", "imgs", "jpegimages", "data"}
_SAMPLE_SIZE = 50  # images of a COCO file on which the rules are ranked

PathComponents = tuple[str, ...]


class _ImageRank(NamedTuple):
    matching_parent_count: int  # trailing directories in common with the path in the label file
    common_name_count: int  # directory names in common with the path of the label file
    has_same_split: bool
    has_same_suffix: bool
    is_in_image_directory: bool


class ImageResolver:
    """Resolves each image path independently, by its file name."""

    def __init__(self, index: FileIndex) -> None:
        self.index = index
        self._images: dict[tuple[Path, str], list[Path]] = defaultdict(list)  # by ancestor and stem
        for image in index.images:
            for ancestor in self._list_ancestors(image):
                self._images[ancestor, make_key(image.stem)].append(image)

    def find_search_root(self, label_file: Path, raw_paths: Iterable[str]) -> Path:
        """Return the nearest ancestor of ``label_file`` that contains any of its images."""
        stems = set(map(_get_stem_key, raw_paths))
        for ancestor in self._list_ancestors(label_file):
            if any((ancestor, stem) in self._images for stem in stems):
                return ancestor
        return label_file.parent

    def resolve(self, raw_path: str, label_file: Path, search_root: Path, subset: str = "") -> Path:
        """Return the best match for ``raw_path`` under ``search_root``, or its expected path."""
        index, components = self.index, split_path(raw_path) or ["(no name)"]
        if match := index.find(expected := label_file.parent.joinpath(*components)):
            return match

        def compute_rank(image: Path) -> _ImageRank:
            parents = list(map(make_key, image.parts[-2::-1]))
            pairs = zip(map(make_key, [*components[-2::-1], subset]), parents, strict=False)
            return _ImageRank(
                len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))),
                len(set(parents) & set(map(make_key, label_file.parent.parts))),
                index.get_directory_split(image.parent) == index.get_file_split(label_file),
                make_key(image.suffix) == make_key(expected.suffix),
                not _IMAGE_DIRECTORIES.isdisjoint(parents[:2]),
            )

        candidates = self._images.get((search_root, _get_stem_key(raw_path)), ())
        ranked = sorted((compute_rank(image), image) for image in candidates)
        if len(ranked) > 1 and ranked[-1][0] == ranked[-2][0]:
            raise InputError(
                f"{raw_path} in {label_file} matches both {ranked[-2][1]} and {ranked[-1][1]}: "
                "move the label file into the directory of its images"
            )
        return ranked[-1][1] if ranked else expected

    def resolve_single_image(self, raw_path: str, label_file: Path) -> Path:
        """Return the image of a file that labels one image. Its ``raw_path`` may be stale."""
        index, stem, directory = self.index, make_key(label_file.stem), label_file.parent
        candidates = self._images.get((directory, stem), ())
        if len(siblings := [image for image in candidates if image.parent == directory]) == 1:
            return siblings[0]
        components = split_path(raw_path) or [label_file.with_suffix(".jpg").name]
        expected = directory.joinpath(*components)
        if match := index.find(expected) or index.find(label_file.with_name(components[-1])):
            return match
        is_stale = _get_stem_key(raw_path) != stem and (index.root, stem) in self._images
        name = label_file.with_suffix(".jpg").name if is_stale else "/".join(components)
        match = self.resolve(name, label_file, self.find_search_root(label_file, [name]))
        # An image that has a sibling label file belongs to that file.
        return expected if index.find(match.with_suffix(label_file.suffix)) else match

    def _list_ancestors(self, path: Path) -> Sequence[Path]:
        return path.parents[: len(path.parts) - len(self.index.root.parts)]


class _PathRule(NamedTuple):
    """Replaces the first ``prefix_length`` components of a foreign path by ``root``."""

    root: Path
    prefix_length: int

    def apply(self, components: PathComponents) -> Path:
        return self.root.joinpath(*components[min(self.prefix_length, len(components) - 1) :])


class _RuleRank(NamedTuple):
    matches_majority: bool
    has_related_name: bool  # the root is named after the split or the stem of the label file
    match_count: int
    negative_prefix_length: int
    is_conventional: bool


class CocoImageResolver:
    """Resolves all image paths of a COCO file by one rule, so that no 0001.jpg replaces another.

    Args:
        external_images: the paths of images outside ``index``, by their ``file_name``.
    """

    def __init__(self, index: FileIndex, external_images: Mapping[str, Path]) -> None:
        self.index, self.external_images = index, external_images
        self._resolved_paths: set[Path] = set()
        # By ancestor and file name.
        self._images: dict[tuple[PathComponents, str], list[Path]] = defaultdict(list)
        for image in index.images:
            components, name = image.parts, normalize_path(image.name)
            for depth in range(len(index.root.parts), len(components)):
                self._images[components[:depth], name].append(image)

    def make_locator(
        self, label_file: Path, split: str | None, images: Iterable[Record]
    ) -> Callable[[Record], Path]:
        """Return a function from an entry of ``images`` to its path, which may not exist."""
        rule = self._select_rule(label_file, split, list(map(_split_file_name, images)))

        def locate_image(image: Record) -> Path:
            expected = rule.apply(_split_file_name(image))
            external = find_original_photo(image, label_file)
            external = external or self.external_images.get(image["file_name"], expected)
            path = self.index.find(expected) or self.index.find(external) or expected
            self._resolved_paths.add(path)
            return path

        return locate_image

    def _select_rule(
        self, label_file: Path, split: str | None, paths: list[PathComponents]
    ) -> _PathRule:
        """Search the ancestors of ``label_file``, nearest first, until a rule finds a majority."""
        sample = paths[:: len(paths) // _SAMPLE_SIZE + 1]

        @cache
        def count_unique(prefix_length: int) -> int:
            return len({path[min(prefix_length, len(path) - 1) :] for path in paths})

        ranked: list[tuple[_RuleRank, _PathRule]] = []
        for ancestor in (
            path for path in label_file.parents if path.is_relative_to(self.index.root)
        ):
            ranked = [
                (rank, rule)
                for rule in self._list_rules(ancestor, sample)
                if count_unique(rule.prefix_length) == count_unique(0)
                and (rank := self._compute_rank(rule, label_file, split, sample))
            ]
            ranked.sort(reverse=True)
            if ranked and ranked[0][0].matches_majority:
                break
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            raise InputError(
                f"the images of {label_file} match both {ranked[1][1].root} and "
                f"{ranked[0][1].root}: move the label file into the directory of its images"
            )
        return ranked[0][1] if ranked else _PathRule(label_file.parent, 0)

    def _list_rules(self, ancestor: Path, sample: list[PathComponents]) -> set[_PathRule]:
        """Return every rule that maps a path of ``sample`` to an image under ``ancestor``."""
        return {
            _PathRule(image.parents[length - 1], len(path) - length)
            for path in sample
            for image in self._images.get((ancestor.parts, normalize_path(path[-1])), ())
            for length in range(1, min(len(path), len(image.parents)) + 1)
            if normalize_path("/".join(image.parts[-length:]))
            == normalize_path("/".join(path[-length:]))
        }

    def _compute_rank(
        self, rule: _PathRule, label_file: Path, split: str | None, sample: list[PathComponents]
    ) -> _RuleRank | None:
        matches = [*filter(None, (self.index.find(rule.apply(path)) for path in sample))]
        root_split = self.index.get_directory_split(rule.root)
        # A split may use another split's directory only if they have no image in common.
        is_disjoint = self._resolved_paths and self._resolved_paths.isdisjoint(matches)
        if split and root_split and root_split != split and not is_disjoint:
            return None
        names, stem = (
            list(map(normalize_path, rule.root.parts[-2:])),
            normalize_path(label_file.stem),
        )
        is_in_stem = any(
            re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stem) for name in names
        )
        return _RuleRank(
            2 * len(matches) > len(sample),
            is_in_stem or (root_split is not None and root_split == split),
            len(matches),
            -rule.prefix_length,
            rule.root == label_file.parent or not _IMAGE_DIRECTORIES.isdisjoint(names),
        )


def find_original_photo(image: Record, label_file: Path) -> Path | None:
    """Return the file at the ``path`` that a survey adds to a COCO image, if it exists."""
    path = label_file.parent / str(image.get("path") or "")
    return path if os.path.isfile(path) else None  # noqa: PTH113 (accepts invalid names)


def report_unlabelled_images(data: LabelledData, index: FileIndex, reason: str, hint: str) -> None:
    labelled_paths = {record["file_name"] for record in data.records}
    unlabelled = [image for image in index.images if str(image) not in labelled_paths]
    if unlabelled and data.source.is_dir():
        data.notes.append(
            f"{len(unlabelled)} images, such as {unlabelled[0]}, {reason} and are not used. "
            f"To mark an image as empty, {hint}"
        )


def _get_stem_key(raw_path: str) -> str:
    name = Path("".join(split_path(raw_path)[-1:]))
    return make_key(name.stem if name.suffix.lower() in PHOTO_SUFFIXES else name.name)


def _split_file_name(image: Record) -> PathComponents:
    return tuple(split_path(image["file_name"] or "")) or ("(no file_name)",)
