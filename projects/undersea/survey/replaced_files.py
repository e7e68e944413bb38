"""Keep the review and the results of files whose paths now have other bytes.

A photo that was only geotagged has the same pixels, so it inherits its review. A file on another
memory card is other footage, so the earlier card stays in the tables as an input of its own.
"""

import hashlib
from collections import defaultdict
from contextlib import suppress

from ..fileio.directories import iterate_copy_names
from ..formatting import format_count
from ..media.images import read_page
from .frame_source import READ_ERRORS
from .inputs import Locations
from .store import File, FileState, FileType, Frame, Store


def link_identical_photos(store: Store, locations: Locations) -> None:
    """Hash the pixels of the annotated photos and, if one is gone, of its possible successors."""
    annotated, digests = store.get_annotated_contents(), store.get_pixel_digests()
    if not annotated:
        return
    photos = [file for file in store.get_files() if file.kind == FileType.PHOTO]
    current = [
        file for file in photos if file.state == FileState.DONE and locations.find_path(file)
    ]
    found = {digests.get(file.content_key) for file in current}
    has_orphans = any(digests[key] not in found for key in annotated & digests.keys())
    new_digests = {}
    for file in current:
        if file.content_key not in digests and (has_orphans or file.content_key in annotated):
            with suppress(*READ_ERRORS):
                digest = hashlib.sha256()
                for page in range(file.page_count):
                    digest.update(read_page(locations.get_path(file), page).image.tobytes())
                new_digests[file.content_key] = digest.hexdigest()[:32]
    store.add_pixel_digests(new_digests)
    if has_orphans and new_digests:
        store.mark_dirty()


def keep_earlier_cards(store: Store, locations: Locations) -> list[str]:
    """Move the replaced files of an earlier card to a new input, and return notes."""
    files, names = store.get_files(), store.get_input_names()
    current = {(file.input_id, file.path): file for file in files if file.state == FileState.DONE}
    pairs = defaultdict(list)  # by input, each replaced file with its successor
    for file in files:
        successor = current.get((file.input_id, file.path))
        if file.state == FileState.REPLACED and successor and store.count_frames(file):
            pairs[file.input_id].append((file, successor))
    notes = []
    for input_id, input_pairs in pairs.items():
        file_count = sum(
            file.input_id == input_id and file.kind != FileType.OTHER for file in current.values()
        )
        latest = {file.path: (file, successor) for file, successor in input_pairs}
        is_input_replaced = len(latest) > max(file_count / 2, 1)
        earlier = {
            path: file
            for path, (file, successor) in latest.items()
            if _is_other_footage(store, file, successor, is_input_replaced)
        }
        if not earlier:
            continue
        root = locations.roots[input_id]
        candidates = iterate_copy_names(f"{root.stem} (earlier)", root.suffix)
        name = next(item for item in candidates if item not in names.values())
        new_id = store.add_input(name)
        names[new_id], locations.roots[new_id] = name, root.with_name(name)
        for file in (file for file, _ in input_pairs if file.path in earlier):
            file.input_id = new_id  # with any older versions, which stay replaced
            file.state = FileState.DONE if file is earlier[file.path] else file.state
            store.save_file(file)
        store.mark_dirty()
        locations.save()
        notes.append(
            f"{root} now has other footage under the same names. The results of the earlier "
            f"{format_count(len(earlier), 'file')} stay in the tables, under {name}."
        )
    return notes


def _is_other_footage(store: Store, old: File, new: File, is_input_replaced: bool) -> bool:
    """Return whether ``new`` is another recording, rather than an edited or repaired ``old``."""
    if (
        old.problem
        or new.problem
        or store.get_corrupt_indices(old)
        or store.get_corrupt_indices(new)
    ):
        return False
    digests = store.get_pixel_digests()
    if digests.get(old.content_key, "old") == digests.get(new.content_key):
        return False
    old_frames, new_frames = (
        list(store.iterate_frames(file, with_masks=False)) for file in (old, new)
    )
    if not new_frames or _list_boxes(old_frames) == _list_boxes(new_frames) != []:
        return False
    old_time = old.clock_start or old_frames[0].capture.timestamp
    new_time = new.clock_start or new_frames[0].capture.timestamp
    if old_time and new_time:
        return old_time != new_time
    return is_input_replaced or old.content_key in store.get_annotated_contents()


def _list_boxes(frames: list[Frame]) -> list[object]:
    return [(frame.index, item.box) for frame in frames for item in frame.detections]
