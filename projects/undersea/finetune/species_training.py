"""Fit a species head to labelled crops by kernel ridge regression.

Shapes: N crops, V views of each, C channels.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vit_uwa import DINOv2

from ..checkpoint import load_model, save_model, update_header
from ..engine import Predictor
from ..engine.output_directory import RunDirectory, Scores
from ..errors import InputError
from ..geometry.matching import find_connected_components
from ..inference import ModelOptions
from ..labels import LabelledData
from ..labels.class_names import match_classes
from ..labels.records import Record
from ..labels.training_hashes import encode_perceptual_hashes, encode_training_hashes
from ..modeling import JointRCNN, SpeciesHead
from ..modeling.joint.species_head import compute_kernel_similarity
from .species_evaluation import (
    SpeciesPrediction,
    iterate_fish_crops,
    load_crop_predictor,
    predict_species,
    write_species_scores,
)

_MAX_EXAMPLES = 5000  # views of crops. The fit's memory is quadratic in this.
_MAX_SPECIES = 1000
_RIDGE = 0.02
_SAME_ANIMAL_COSINE = 0.93  # from which two crops are treated as adjacent frames
_REJECTION_QUANTILE = 0.05  # the fraction of held-out crops of known species that are rejected
_MIN_HELD_OUT_CROPS = 10  # to fit the rejection threshold
_DEFAULT_MIN_SCORE = 0.3  # the rejection threshold with fewer crops


def train_species_head(data: LabelledData, options: ModelOptions, run: RunDirectory) -> Scores:
    """Add a head for the species in ``data`` to the model of ``options``, and evaluate it."""
    data.rename_single_split()
    predictor = load_crop_predictor(options)
    records = _select_examples(data)
    labels = sorted({record["label"] for record in records})
    names = [data.classes[label] for label in labels]
    _require_species_support(predictor, names, data, options)

    previous_species = predictor.info.species_names
    is_dropped = [label is None for label in match_classes(previous_species, names)]
    if dropped_names := ", ".join(compress(previous_species, is_dropped)):
        print(f"There are no crops of {dropped_names} here, so the new model will not name them.")

    crops = list(iterate_fish_crops(predictor, records))
    views = [crops, [crop[:, ::-1] for crop in crops]][: _MAX_EXAMPLES // len(crops)]
    head, held_out_outputs, unknown_rejection_rate = fit_species_head(
        torch.stack([predictor.embed_crops(view).cpu() for view in views]),
        torch.tensor([labels.index(record["label"]) for record in records]),
        [record["animal"] for record in records],
    )
    _save_species_model(head, names, records, options, run)

    if "val" in data.splits:
        split = "val"
        predictions = predict_species(
            data, split, replace(options, weights=run.model_path, config=None)
        )
    else:
        print("\nThere is no validation split, so each animal is named without its own crops.")
        split, output_labels = "train", [*labels, len(data.classes)]
        predictions = [
            SpeciesPrediction(record, crop, output_labels[output])
            for record, crop, output in zip(records, crops, held_out_outputs.tolist(), strict=True)
            if output >= 0
        ]
    return write_species_scores(
        data, split, predictions, set(labels), run.path, unknown_rejection_rate
    )


def _select_examples(data: LabelledData) -> list[Record]:
    """Return the training crops. Above ``_MAX_EXAMPLES``, subsample the most common species."""
    by_species = defaultdict(list)
    for record in data.splits.get("train", ()):
        by_species[record["label"]].append(record)
    if not 0 < len(by_species) <= _MAX_SPECIES:
        raise InputError(
            f"{data.source} has crops of {len(by_species)} species to train on, "
            f"not 1 to {_MAX_SPECIES}"
        )
    selected: list[Record] = []
    for index, records in enumerate(sorted(by_species.values(), key=len)):
        count = min(len(records), (_MAX_EXAMPLES - len(selected)) // (len(by_species) - index))
        selected += [
            records[position] for position in np.linspace(0, len(records) - 1, count).astype(int)
        ]
    if len(selected) < len(data.splits["train"]):
        print(f"Only {len(selected)} crops are used: all of rare species, and some of common ones.")
    return selected


def _require_species_support(
    predictor: Predictor, names: list[str], data: LabelledData, options: ModelOptions
) -> None:
    model, classes = predictor.model, predictor.metadata.stuff_classes
    has_vit = isinstance(model, JointRCNN) and isinstance(model.backbone.vit, DINOv2)
    if not has_vit or predictor.fish_label is None:
        raise InputError(
            f"{options.weights} cannot learn species: that takes the bundled model, or one that "
            "was fine-tuned from it and has the class fish"
        )
    for name, label in zip(names, match_classes(names, classes), strict=True):
        if label not in (None, predictor.fish_label):
            raise InputError(
                f"{data.source} has crops of {name}, which is a class of the model already. "
                "Leave them out, or put them in a directory named fish if they are to stay fish"
            )


def _save_species_model(
    head: SpeciesHead,
    names: list[str],
    records: list[Record],
    options: ModelOptions,
    run: RunDirectory,
) -> None:
    model, info = load_model(options.weights, options.config)
    model.species_head = head
    sizes = {
        "num_examples": len(head.examples),
        "num_species": len(names),
        "channels": head.examples.shape[1],
    }
    architecture = info.architecture | {"species_head": {"part": "SpeciesHead", **sizes}}
    changes = {
        "architecture": architecture,
        "species": names,
        "learnt": info.training_image_hashes + encode_training_hashes(records),
        "perceptual_hashes": encode_perceptual_hashes(records, info),
    }
    save_model(model, update_header(info, changes), run.model_path)


class SpeciesFit(NamedTuple):
    """A fitted head, with its cross-validation results.

    Attributes:
        held_out_outputs: (N,), the head's output for each crop when its animal is held out, or -1
            for the only animal of a species.
        unknown_rejection_rate: the fraction of crops rejected when their species is held out.
    """

    head: SpeciesHead
    held_out_outputs: Tensor
    unknown_rejection_rate: float


def fit_species_head(
    features: Tensor, labels: Tensor, animal_ids: Sequence[Hashable]
) -> SpeciesFit:
    """Fit ``features`` (V, N, C) to ``labels`` (N,). The first view is the unflipped crop."""
    view_count, crop_count, _ = features.shape
    examples, targets = features.flatten(0, 1), F.one_hot(labels.repeat(view_count)).double()
    kernel = compute_kernel_similarity(examples, examples).double()
    kernel.diagonal().add_(_RIDGE)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
    weights = inverse @ targets

    def compute_held_out_scores(groups: Iterable[Sequence[int]]) -> Tensor:
        """Score each group's crops by the fit to all others (Allen's PRESS, for blocks)."""
        scores = torch.full((crop_count, targets.shape[1]), torch.nan)
        for group in groups:
            rows = (torch.arange(view_count)[:, None] * crop_count + torch.tensor(group)).flatten()
            errors = torch.linalg.solve(inverse[rows[:, None], rows], weights[rows])
            scores[list(group)] = (targets[rows] - errors)[: len(group)].float()
        return scores

    label_list, groups = labels.tolist(), _group_by_animal(features[0], labels, animal_ids)
    animal_counts = Counter(label_list[group[0]] for group in groups)
    best_scores, outputs = compute_held_out_scores(
        group for group in groups if animal_counts[label_list[group[0]]] > 1
    ).max(1)
    is_scored = best_scores.isfinite()
    min_score = (
        float(best_scores[is_scored].quantile(_REJECTION_QUANTILE))
        if is_scored.sum() >= _MIN_HELD_OUT_CROPS
        else _DEFAULT_MIN_SCORE
    )
    held_out_outputs = outputs.where(best_scores >= min_score, targets.shape[1]).where(
        is_scored, -1
    )

    species_groups = ((labels == label).nonzero()[:, 0].tolist() for label in animal_counts)
    rejection_rate = (compute_held_out_scores(species_groups).amax(1) < min_score).float().mean()
    head = SpeciesHead(len(examples), targets.shape[1], examples.shape[1])
    head.load_state_dict(
        {"examples": examples, "weights": weights, "least_score": torch.tensor([min_score])}
    )
    return SpeciesFit(
        head, held_out_outputs, float(rejection_rate) if len(animal_counts) > 1 else torch.nan
    )


def _group_by_animal(
    features: Tensor, labels: Tensor, animal_ids: Sequence[Hashable]
) -> list[list[int]]:
    """Group the crops that have the same animal ID, or the same label and similar features."""
    is_similar = (features @ features.T > _SAME_ANIMAL_COSINE) & (labels[:, None] == labels)
    first_indices: dict[Hashable, int] = {}
    edges = [
        (index, first_indices.setdefault(animal, index)) for index, animal in enumerate(animal_ids)
    ]
    return find_connected_components(
        len(animal_ids), [*edges, *is_similar.triu(1).nonzero().tolist()]
    )
