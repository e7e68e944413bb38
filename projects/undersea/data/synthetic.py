"""Synthetic underwater scenes with exact labels, for the demo and for tests."""

import json
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as rle

CLASSES = ("fish", "starfish", "jellyfish")

_ANGLES = np.linspace(0, 2 * np.pi, 60, endpoint=False)


def write_synthetic_split(
    directory: Path, split: str, count: int, seed: int, size: tuple[int, int] = (384, 512)
) -> Path:
    """Draw ``count`` scenes into ``directory/split``, and return the path of their COCO file."""
    rng = np.random.default_rng(seed)
    (directory / split).mkdir(parents=True, exist_ok=True)
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for image_id in range(1, count + 1):
        image, animals = draw_scene(rng, *size)
        name = f"synthetic_{image_id:04}.jpg"
        cv2.imencode(".jpg", image)[1].tofile(directory / split / name)
        images.append({"id": image_id, "file_name": name, "height": size[0], "width": size[1]})
        for label, mask in animals:
            encoded = rle.encode(np.asfortranarray(mask))
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": label + 1,
                    "segmentation": {**encoded, "counts": encoded["counts"].decode()},
                    "bbox": rle.toBbox(encoded).tolist(),
                    "area": int(mask.sum()),
                    "iscrowd": 0,
                }
            )
    coco = {
        "info": {"description": "Synthetic underwater scenes drawn by undersea. Not real data."},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)],
    }
    path = directory / f"{split}.json"
    path.write_text(json.dumps(coco))
    return path


def draw_scene(
    rng: np.random.Generator, height: int, width: int
) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
    """Return a BGR image, and the label and mask of each animal in it."""
    water = np.array([170, 130, 30]) + rng.uniform(-25, 25, 3)
    light = np.linspace(1.15, 0.55, height)[:, None, None]
    noise = rng.normal(0, 9, (4, 5, 3))
    image = water * light + cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)

    animals: list[tuple[int, np.ndarray]] = []
    for _ in range(rng.integers(2, 6)):
        label = int(rng.integers(len(CLASSES)))
        polygon, colour = _sample_animal(label, rng)
        radius = rng.uniform(0.12, 0.22) * min(height, width)
        centre = rng.uniform(radius, [width - radius, height - radius])
        points = np.round(polygon * radius + centre).astype(np.int32)
        mask = cv2.fillPoly(np.zeros((height, width), np.uint8), [points], 1).astype(bool)
        if not any((mask & existing).any() for _, existing in animals):
            opacity = rng.uniform(0.55, 0.9)
            image[mask] = (1 - opacity) * image[mask] + opacity * colour
            animals.append((label, mask))

    image = cv2.GaussianBlur(image, (0, 0), 1) + rng.normal(0, 3, image.shape)
    return image.clip(0, 255).astype(np.uint8), animals


def _sample_animal(label: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a polygon (points, 2) approximately within the unit circle, and a BGR colour."""
    if CLASSES[label] == "fish":
        arc = np.linspace(-2.8, 2.8, 40)
        body = 0.25 + 0.75 * np.cos(arc) + 0.42j * np.sin(arc)
        polygon = np.append(body, [-0.95 + 0.4j, -0.8, -0.95 - 0.4j])
        polygon = -polygon.conj() if rng.random() < 0.5 else polygon
        max_angle, colour = 0.5, (60, 200, 240)
    elif CLASSES[label] == "starfish":
        polygon = (0.68 + 0.32 * np.cos(5 * _ANGLES)) * np.exp(1j * _ANGLES)
        max_angle, colour = np.pi, (70, 90, 230)
    else:
        rim = np.linspace(-0.75, 0.75, 30)
        bell = 0.75 * np.exp(-1j * np.linspace(0, np.pi, 25))
        polygon = np.append(bell, rim + 1j * (0.45 - 0.3 * np.cos(rim * 4 * np.pi)))
        max_angle, colour = 0.4, (235, 190, 225)
    polygon = polygon * np.exp(1j * rng.uniform(-max_angle, max_angle))
    return np.stack([polygon.real, polygon.imag], 1), colour + rng.uniform(-25, 25, 3)
