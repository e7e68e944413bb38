"""Mask2Former against Hugging Face's, with the same weights."""

import pytest
import torch
from transformers import Mask2FormerConfig
from transformers.models.mask2former import modeling_mask2former as reference

from undersea.checkpoint.key_mapping import PUBLISHED_RULES, translate_key
from undersea.modeling import Mask2FormerHead
from undersea.modeling.mask2former.loss import Prediction, compute_set_losses

CONFIG = Mask2FormerConfig(
    feature_size=64,
    mask_feature_size=64,
    hidden_dim=64,
    encoder_feedforward_dim=48,
    dim_feedforward=48,
    encoder_layers=2,
    decoder_layers=5,  # the reference counts the first prediction as a layer
    num_attention_heads=4,
    num_queries=6,
    num_labels=3,
    train_num_points=40_000,
)
KEY_MAPPING = [
    (r"input_convs\.(\d)\.norm", r"input_projections.\1.1"),
    (r"input_convs\.(\d)", r"input_projections.\1.0"),
    (r"level_encoding\.weight", "level_embed"),
    (r"pixel_decoder\.layers", "pixel_decoder.encoder.layers"),
    (r"\.attention\.", ".self_attn."),
    (r"(encoder.*)norms\.1", r"\1final_layer_norm"),
    (r"(encoder.*)norms\.0", r"\1self_attn_layer_norm"),
    (r"lateral\.norm", "adapter_1.1"),
    (r"lateral", "adapter_1.0"),
    (r"\boutput\.norm", "layer_1.1"),
    (r"\boutput\.", "layer_1.0."),
    (r"mask_feature", "mask_projection"),
    (r"feed_forward\.0", "fc1"),
    (r"feed_forward\.2", "fc2"),
    (r"^query_feat", "queries.queries_features"),
    (r"^query_embed", "queries.queries_embedder"),
    (r"^level_embed", "queries.level_embed"),
    (r"^layers", "queries.decoder.layers"),
    (r"^post_norm", "queries.decoder.layernorm"),
    (
        r"^mask_embed\.(\d)",
        lambda m: f"queries.decoder.mask_predictor.mask_embedder.{int(m[1]) // 2}.0",
    ),
    (r"cross_attention", "cross_attn"),
    (r"self_attention", "self_attn"),
    (r"norms\.0", "cross_attn_layer_norm"),
    (r"norms\.1", "self_attn_layer_norm"),
    (r"norms\.2", "final_layer_norm"),
]


@pytest.fixture
def head():
    return Mask2FormerHead(16, 3, 64, 4, 48, 6, encoder_depth=2, decoder_depth=4).eval()


@torch.no_grad()
def test_predictions_match_transformers(head):
    state = {}
    for key, value in head.state_dict().items():
        value.add_(0.1 * torch.randn_like(value))
        if "self_attention.in_proj_" in key:
            for name, chunk in zip("qkv", value.chunk(3), strict=True):
                state[translate_key(key.replace("in_proj_", f"{name}_proj."), KEY_MAPPING)] = chunk
        else:
            state[translate_key(key, KEY_MAPPING)] = value
    reference_head = torch.nn.ModuleDict(
        {
            "pixel_decoder": reference.Mask2FormerPixelDecoder(CONFIG, [16] * 4),
            "queries": reference.Mask2FormerTransformerModule(64, CONFIG),
            "cls_embed": torch.nn.Linear(64, 4),
        }
    ).eval()
    reference_head.load_state_dict(state)

    maps = [torch.randn(2, 16, 16 >> level, 24 >> level) for level in range(4)]
    pixels = reference_head.pixel_decoder(maps)
    decoded = reference_head.queries(pixels.multi_scale_features, pixels.mask_features)
    expected = zip(decoded.intermediate_hidden_states, decoded.masks_queries_logits, strict=True)
    for actual, (queries, masks) in zip(head.predict_per_layer(maps), expected, strict=True):
        torch.testing.assert_close(actual.masks, masks, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(
            actual.classes, reference_head.cls_embed(queries.transpose(0, 1)), rtol=1e-3, atol=1e-3
        )


def test_losses_match_transformers():
    label_maps = torch.randint(3, (2, 3, 4)).repeat_interleave(8, 1).repeat_interleave(8, 2)
    label_maps[1][label_maps[1] == 0] = 255
    labels = [torch.tensor([0, 1, 2]), torch.tensor([1, 2])]
    masks = [(label_maps[index] == labels[index][:, None, None]).float() for index in range(2)]
    prediction = Prediction(torch.randn(2, 6, 4), 2 * torch.randn(2, 6, 6, 8))

    weights = {"loss_cross_entropy": 2, "loss_mask": 5, "loss_dice": 5}
    reference_losses = reference.Mask2FormerLoss(CONFIG, weights)(
        prediction.masks, prediction.classes, masks, labels
    )
    actual = compute_set_losses([prediction], label_maps, CONFIG.train_num_points)
    # The points are random, so the two agree only within the sampling error.
    expected = [weight * reference_losses[name].item() for name, weight in weights.items()]
    assert [loss.item() for loss in actual.values()] == pytest.approx(expected, rel=0.01)


def test_keys_map_to_published_names(head):
    names = {
        translate_key(f"head.{key}", PUBLISHED_RULES).removeprefix("decode_head.")
        for key in head.state_dict()
    }
    assert len(names) == len(head.state_dict())
    assert names >= {
        "pixel_decoder.input_convs.2.conv.bias",
        "pixel_decoder.input_convs.2.gn.weight",
        "pixel_decoder.encoder.layers.1.attentions.0.sampling_offsets.weight",
        "pixel_decoder.encoder.layers.1.ffns.0.layers.0.0.weight",
        "pixel_decoder.level_encoding.weight",
        "pixel_decoder.lateral_convs.0.gn.bias",
        "pixel_decoder.output_convs.0.conv.weight",
        "pixel_decoder.mask_feature.bias",
        "transformer_decoder.layers.3.attentions.1.attn.in_proj_weight",
        "transformer_decoder.layers.3.ffns.0.layers.1.bias",
        "transformer_decoder.layers.3.norms.2.weight",
        "transformer_decoder.post_norm.bias",
        "mask_embed.4.weight",
    }
