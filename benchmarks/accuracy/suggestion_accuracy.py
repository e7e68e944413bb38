"""Score the review's suggestions: ``python -m benchmarks.accuracy.suggestion_accuracy DATA``."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from undersea.inference.backends.crop_embedder import CropEmbedder
from undersea.inference.name_suggestion import suggest_labels
from undersea.labels import read_labels
from undersea.labels.records import xywh_to_xyxy
from undersea.media.images import read_image
from undersea.media.transforms import crop_square

_CROPS_PER_CLASS, _EXAMPLES_PER_CLASS, _DRAW_COUNT = 16, 3, 30
_OTHER_ANIMALS = {"jellyfish", "penguin", "puffin", "starfish", "stingray"}


def score_suggestions(data_root: Path) -> Iterator[tuple[str, str]]:
    """Name a few fish of each Fish4Knowledge species. Query the rest, and Aquarium's non-fish."""
    embedder, rng = CropEmbedder(), np.random.default_rng(0)
    fish, label_list = [], []
    for label, directory in enumerate(sorted((data_root / "Fish4Knowledge/val").iterdir())):
        for path in rng.permutation(np.array(sorted(directory.iterdir())))[:_CROPS_PER_CLASS]:
            image = read_image(path)
            fish.append(embedder(crop_square(image, (0, 0, image.shape[1], image.shape[0]))))
            label_list.append(label)
    vectors, labels = np.stack(fish), np.array(label_list)
    others = np.stack([embedder(crop) for crop in _crop_other_animals(data_root / "Aquarium")])

    rates = defaultdict(list)
    for _ in range(_DRAW_COUNT):
        groups = (rng.permutation(np.flatnonzero(labels == label)) for label in set(label_list))
        rows = np.concatenate([group[:_EXAMPLES_PER_CLASS] for group in groups])
        suggestions = suggest_labels(vectors[rows], labels[rows], np.delete(vectors, rows, 0))
        for (suggestion, _), expected in zip(suggestions, np.delete(labels, rows), strict=True):
            rates["Fish with the right suggestion"].append(suggestion == expected)
            rates["Fish with no suggestion"].append(suggestion is None)
        for suggestion, _ in suggest_labels(vectors[rows], labels[rows], others):
            rates["Other animals with no suggestion"].append(suggestion is None)
    yield from ((name, f"{np.mean(values):.0%}") for name, values in rates.items())


def _crop_other_animals(directory: Path) -> list[np.ndarray]:
    data = read_labels(directory)
    crops: dict[str, list[np.ndarray]] = defaultdict(list)
    for record in data.records:
        boxes = {data.classes[item["category_id"]]: item["bbox"] for item in record["annotations"]}
        for name in boxes.keys() & _OTHER_ANIMALS:
            if len(crops[name]) < _CROPS_PER_CLASS:
                x1, y1, x2, y2 = xywh_to_xyxy(boxes[name])
                crops[name].append(
                    crop_square(read_image(Path(record["file_name"])), (x1, y1, x2, y2))
                )
    return [crop for group in crops.values() for crop in group]


if __name__ == "__main__":
    for row in score_suggestions(Path(sys.argv[1])):
        print(*row, sep=": ")
