"""Synthetic labelled scenes, and writers for the export format of each annotation tool."""

import json
from typing import NamedTuple

import cv2
import numpy as np
from pycocotools import mask as rle

NAMES = ["récif", "wrecks/ruins", "fish"]
HEIGHT, WIDTH = 48, 64


class Scene(NamedTuple):
    name: str
    image: np.ndarray
    objects: list  # pairs of a class name and a polygon's points

    def save(self, directory, suffix=".png"):
        directory.mkdir(parents=True, exist_ok=True)
        cv2.imencode(suffix, self.image)[1].tofile(directory / f"{self.name}{suffix}")


def make_scenes(seed, count=4, names=NAMES):
    """Return scenes of triangles on noise. The first scene is empty."""
    rng, results = np.random.default_rng(seed), []
    for index in range(count):
        image = rng.integers(60, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
        objects = []
        for side in range(min(index, 2)):
            corner = rng.integers(8, size=2) + np.array([32 * side, 4])
            points = corner + np.array([[0, 0], [22, rng.integers(8)], [8, 30]])
            label = (index + side) % len(names)
            cv2.fillPoly(image, [points.astype(np.int32)], (255 * np.eye(3)[label % 3]).tolist())
            objects.append((names[label], points.tolist()))
        results.append(Scene(f"épave {index}", image, objects))
    return results


def encode_polygon(points):
    encoded = rle.frPyObjects([np.ravel(points).tolist()], HEIGHT, WIDTH)[0]
    return {**encoded, "counts": encoded["counts"].decode()}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, ensure_ascii=False, indent=1), "utf-8")
    return path


def write_coco(path, directory, scene_list, ids=None, prefix=""):
    """Write masks alternately as polygons and as RLE, with image ids from 0 and no `info`."""
    ids = ids or {name: index for index, name in enumerate(NAMES)}
    images, annotations = [], []
    for index, scene in enumerate(scene_list):
        scene.save(directory)
        name = f"{prefix}{scene.name}.png"
        images.append({"id": index, "file_name": name, "height": HEIGHT, "width": WIDTH})
        for name, points in scene.objects:
            mask = encode_polygon(points) if len(annotations) % 2 else [np.ravel(points).tolist()]
            fields = {"id": len(annotations), "image_id": index, "category_id": ids[name]}
            annotations.append({**fields, "segmentation": mask})
    categories = [{"id": class_id, "name": name} for name, class_id in ids.items()]
    return write_json(
        path, {"images": images, "annotations": annotations, "categories": categories}
    )


def write_yolo(images, labels, scene_list):
    labels.mkdir(parents=True, exist_ok=True)
    for scene in scene_list:
        scene.save(images)
        lines = [
            " ".join(map(str, [NAMES.index(name), *np.divide(points, (WIDTH, HEIGHT)).ravel()]))
            for name, points in scene.objects
        ]
        (labels / f"{scene.name}.txt").write_text("".join(f"{line}\n" for line in lines))


def write_labelme(directory, scene_list, images=None, prefix=""):
    for scene in scene_list:
        scene.save(images or directory)
        shapes = [
            {"label": name, "points": points, "shape_type": "polygon"}
            for name, points in scene.objects
        ]
        content = {"shapes": shapes, "imagePath": f"{prefix}{scene.name}.png", "imageData": None}
        size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
        write_json(directory / f"{scene.name}.json", content | size)


def compute_box(points):
    return [*np.min(points, axis=0).tolist(), *np.max(points, axis=0).tolist()]


def write_voc(images, labels, scene_list):
    labels.mkdir(parents=True, exist_ok=True)
    template = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    for scene in scene_list:
        scene.save(images)
        boxes = [(name, compute_box(points)) for name, points in scene.objects]
        objects = (
            f"<object><name>{name}</name><bndbox>{template.format(*box)}</bndbox></object>"
            for name, box in boxes
        )
        text = f"<annotation><filename>stale.png</filename>{''.join(objects)}</annotation>"
        (labels / f"{scene.name}.xml").write_text(text, "utf-8")


def write_points(path, scene_list, count, names=("sand", *NAMES)):
    """Label random pixels as CoralNet does, and return each scene's rows, columns and labels."""
    rng, lines, results = np.random.default_rng(0), ["Name,Row,Column,Label"], []
    for scene in scene_list:
        scene.save(path.parent)
        coordinates = np.unravel_index(rng.choice(HEIGHT * WIDTH, count, False), (HEIGHT, WIDTH))
        results.append(np.c_[*coordinates, make_label_map(scene)[coordinates]].tolist())
        lines += [f"{scene.name}.png,{y},{x},{names[label]}" for y, x, label in results[-1]]
    path.write_text("\n".join(lines), "utf-8")
    return results


def make_label_map(scene):
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for name, points in scene.objects:
        labels[rle.decode(encode_polygon(points)) > 0] = 1 + NAMES.index(name)
    return labels


def write_masks(images, masks, scene_list, paint=lambda labels: labels, suffix=""):
    for scene in scene_list:
        scene.save(images)
        Scene(scene.name + suffix, paint(make_label_map(scene)), []).save(masks)


def edit_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    write_json(path, content)
