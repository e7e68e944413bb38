"""The stored names of model metadata, and the labels that a header's classes get."""

import json
from pathlib import Path

import pytest

from helpers import tiny_configs
from undersea import load_config, modeling
from undersea.checkpoint import describe_config, update_header
from undersea.checkpoint.architecture import PARTS
from undersea.checkpoint.header import decode_header, encode_header
from undersea.config.loading import set_num_classes
from undersea.serialization import from_stored, to_stored


@pytest.fixture(scope="module")
def info():
    cfg = load_config(*tiny_configs.JOINT)
    set_num_classes(cfg.model, 2)
    info = describe_config(cfg, ["Reefs", "fish"], [3, 5])
    architecture = info.architecture | {"species_head": {"num_species": 2}}
    return update_header(info, {"architecture": architecture, "species": ["Chromis", "Coris"]})


def test_labels_cover_instances_then_class_map_then_species(info):
    assert info.classes == ["Reefs", "fish", "water", "Chromis", "Coris"]
    assert info.class_ids == [3, 5, 4, 6, 7]
    assert (info.object_classes, info.cover_classes, info.species) == (2, [0], [3, 4, 1])


def test_header_lists_classes_by_name_and_round_trips(info):
    text = encode_header(info, {})
    header = json.loads(text)
    assert (header["class_names"], header["class_ids"]) == (["Reefs", "fish"], [3, 5])
    assert (header["cover_classes"], header["species"]) == (["Reefs"], ["Chromis", "Coris"])
    assert vars(decode_header({"undersea": text}, {}, Path())) == vars(info)


def test_update_header_drops_previous_species(info):
    updated = update_header(info, {"species": ["Coris"]})
    assert (updated.classes[3:], updated.species) == (["Coris"], [3, 1])


def test_survey_metadata_omits_architecture_and_training_hashes(info):
    stored = to_stored(info)
    assert not stored.keys() & {"architecture", "preprocessing", "learnt", "perceptual_hashes"}
    assert from_stored(type(info), stored) == info


def test_all_exported_model_parts_have_stored_names():
    assert {getattr(modeling, name) for name in modeling.__all__} <= set(PARTS.values())
