"""Load the model that fine-tuning starts from, and adapt it to the label type."""

from dataclasses import replace
from typing import NamedTuple

from detectron2.config import LazyCall as L
from omegaconf import DictConfig, OmegaConf

from ..checkpoint import BUNDLED, build_with_weights, get_full_model_source, read_weights
from ..checkpoint.architecture import UnknownPartError, to_config
from ..checkpoint.loading import build_from_header
from ..checkpoint.weights import Weights
from ..config.loading import (
    escape_interpolations,
    get_num_classes,
    get_target,
    iterate_nodes,
    load_config,
)
from ..data import InferenceMapper
from ..errors import InputError
from ..labels import LabelledData, LabelType, convert_to_semantic
from ..labels.formats import suim
from ..modeling import JointRCNN, Mask2FormerHead, Segmentor
from ..modeling.introspection import is_semantic

# Object labels cannot train these heads, so they would no longer match the backbone.
_UNTRAINABLE_HEADS = "cover_head", "species_head"


class InitialModel(NamedTuple):
    """The config and weights that fine-tuning starts from.

    Attributes:
        cfg: has ``model``, the test mapper's arguments and, without weights, ``train``.
        weights: of the whole model, if there are any.
    """

    cfg: DictConfig
    weights: Weights | None

    @property
    def is_semantic(self) -> bool:
        return is_semantic(get_target(self.cfg.model))

    @property
    def supports_partial_labels(self) -> bool:
        """Whether the losses can ignore unlabelled regions and objects without a mask."""
        return get_target(self.cfg.model) is JointRCNN

    @property
    def trains_pretrained_backbone(self) -> bool:
        is_frozen = any(node.get("frozen") for node in iterate_nodes(self.cfg.model))
        return not is_frozen and bool(self.weights or self.cfg.train.init_checkpoint)

    @property
    def training_hashes(self) -> str:
        return self.weights.info.training_image_hashes if self.weights and self.weights.info else ""


def load_initial_model(source: str | None, config: str | None, data: LabelledData) -> InitialModel:
    """Return a model for ``data``. For a semantic model, convert ``data`` to class maps.

    Args:
        source: weights; by default the bundled model, or the initial weights of ``config``.
        config: the architecture, if the weights do not describe it.
    """
    if config is not None:
        cfg = load_config(config)
        _require_supported_config(cfg, config)
        initial_model = _load_from_config(cfg, source)
    else:
        initial_model = _load_from_model_file(read_weights(source or BUNDLED))
    if data.is_semantic and initial_model.weights and initial_model.cfg.model.get("cover_head"):
        initial_model = _extract_segmentor(initial_model.cfg, initial_model.weights, data)
    if initial_model.is_semantic and data.label_type == LabelType.OBJECTS:
        convert_to_semantic(data)
    name = source or config
    if data.is_semantic and not initial_model.is_semantic:
        raise InputError(f"{name} predicts instances, but {data.source} labels {data.label_type}")
    if (
        data.label_type == LabelType.POINTS
        and get_target(initial_model.cfg.model.head) is Mask2FormerHead
    ):
        raise InputError(f"{name} needs dense masks, but {data.source} labels points")
    return _remove_untrainable_heads(initial_model)


def _require_supported_config(cfg: DictConfig, name: str) -> None:
    """Raise unless ``cfg`` has our test mapper, from which fine-tuning derives its own mappers."""
    mapper = OmegaConf.select(cfg, "dataloader.test.mapper")
    target = get_target(mapper) if mapper and "_target_" in mapper else None
    if not (isinstance(target, type) and issubclass(target, InferenceMapper)):
        raise InputError(
            f"dataloader.test.mapper of {name} is {getattr(target, '__name__', target)}, but "
            "`undersea train` needs undersea.data.InferenceMapper. Train this config with "
            f"`python -m undersea.train_net --config-file {name}`"
        )


def _remove_untrainable_heads(initial_model: InitialModel) -> InitialModel:
    if initial_model.cfg.model.get("cover_head"):
        print(
            "The new model will report no cover, since labels of objects cannot train a class map. "
            "For cover, survey with the starting model, or train with --task semantic."
        )
    for name in _UNTRAINABLE_HEADS:
        initial_model.cfg.model.pop(name, None)
    if initial_model.weights is None:
        return initial_model
    if initial_model.weights.info and initial_model.weights.info.species_names:
        print("The new model will name no species. Train it on their crops again.")
    tensors = {
        key: tensor
        for key, tensor in initial_model.weights.tensors.items()
        if not key.startswith(_UNTRAINABLE_HEADS)
    }
    return InitialModel(initial_model.cfg, replace(initial_model.weights, tensors=tensors))


def _extract_segmentor(cfg: DictConfig, weights: Weights, data: LabelledData) -> InitialModel:
    """Build a semantic model from a joint model's backbone and cover head."""
    joint, test_mapper = cfg.model, cfg.dataloader.test.mapper
    OmegaConf.resolve(joint)
    names = [*(weights.class_names or ()), *joint.cover_head.other_classes]
    if data.classes == suim.CLASSES:
        codes = {name: code for code, name in suim.UIIS_NAMES.items()}
        names = [codes.get(name, name) for name in names]
    joint.backbone.finest = False
    joint.cover_head.update(num_classes=len(names), other_classes=[])
    cfg.model = L(Segmentor)(
        backbone=joint.backbone,
        head=joint.cover_head,
        pixel_mean=joint.pixel_mean,
        pixel_std=joint.pixel_std,
        window_size=test_mapper.min_size,
    )
    cfg.dataloader.cover_classes = []
    tensors = {
        key.removeprefix("cover_"): tensor
        for key, tensor in weights.tensors.items()
        if key.startswith(("backbone.", "cover_head."))
    }
    return InitialModel(cfg, replace(weights, tensors=tensors, class_names=names))


def _load_from_config(cfg: DictConfig, source: str | None) -> InitialModel:
    if not (source := source or get_full_model_source(cfg)):
        return InitialModel(cfg, None)
    weights = read_weights(source)
    _, info = build_with_weights(cfg, weights)
    return InitialModel(cfg, replace(weights, class_names=info.class_names))


def _load_from_model_file(weights: Weights) -> InitialModel:
    _, info = build_from_header(weights)
    try:
        model, mapper = to_config([info.architecture, info.preprocessing])
    except UnknownPartError as error:
        raise InputError(f"{weights.source} has the argument {error}, which is code") from error
    loaders = {
        "test": {"mapper": mapper},
        "cover_classes": list(map(escape_interpolations, info.cover_class_names)),
    }
    fields = {"model": model, "dataloader": loaders}
    cfg = OmegaConf.create(fields, flags={"allow_objects": True})

    # A file stores `num_classes` in each head. Link them again, except in class-agnostic masks.
    first_head, *other_heads = (node for node in iterate_nodes(cfg.model) if "num_classes" in node)
    for node in other_heads:
        if node.num_classes == get_num_classes(cfg.model) and not _is_class_agnostic_mask_head(
            node
        ):
            node.num_classes = f"${{{first_head._get_full_key('num_classes')}}}"
    return InitialModel(cfg, weights)


def _is_class_agnostic_mask_head(node: DictConfig) -> bool:
    return node._key() == "mask_head" and node.num_classes == 1
