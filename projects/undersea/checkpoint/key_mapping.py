"""Map state-dict keys to the keys in torchvision's and the authors' checkpoints.

The direction is from the model to the file, so that an error can quote the file's keys.
"""

import re
from collections.abc import Callable, Iterable, Sequence

Rule = tuple[str, str | Callable[[re.Match[str]], str]]  # the arguments of `re.sub`
Rules = Sequence[Rule]

RESNET_RULES: Rules = [
    (r"\bstem\.conv1\b", "conv1"),
    (r"\bres(\d)\b", lambda m: f"layer{int(m[1]) - 1}"),
    (r"\bconv(\d)\.norm\b", r"bn\1"),
    (r"\bshortcut\.norm\b", "downsample.1"),
    (r"\bshortcut\b", "downsample.0"),
]

_DETECTOR: Rules = [
    (r"^roi_heads\.stages\.(\d)\.(\w+)", r"roi_heads.\2.\1"),
    (r"(box_head\.\d)\.conv(\d)", lambda m: f"{m[1]}.shared_convs.{int(m[2]) - 1}.conv"),
    (r"^backbone\.fpn_lateral(\d)", lambda m: f"neck.lateral_convs.{int(m[1]) - 2}.conv"),
    (r"^backbone\.fpn_output(\d)", lambda m: f"neck.fpn_convs.{int(m[1]) - 2}.conv"),
    (r"^backbone\.bottom_up", "backbone"),
    (r"^proposal_generator\.rpn_head\.conv", "rpn_head.rpn_conv"),
    (r"^proposal_generator\.rpn_head\.objectness_logits", "rpn_head.rpn_cls"),
    (r"^proposal_generator\.rpn_head\.anchor_deltas", "rpn_head.rpn_reg"),
    (r"^roi_heads\.box_(head|predictor)", "roi_head.bbox_head"),
    (r"(bbox_head[.\d]+)fc(\d)", lambda m: f"{m[1]}shared_fcs.{int(m[2]) - 1}"),
    (r"\bcls_score\b", "fc_cls"),
    (r"\bbbox_pred\b", "fc_reg"),
    (r"^roi_heads\.mask_head", "roi_head.mask_head"),
    (r"\bmask_fcn(\d)", lambda m: f"convs.{int(m[1]) - 1}.conv"),
    (r"(mask_head[.\d]+)deconv", r"\1upsample"),
    (r"(mask_head[.\d]+)predictor", r"\1conv_logits"),
]

_WATERMASK: Rules = [
    (r"\bbox_convs\.(\d)", lambda m: f"lcf_convs.{int(m[1]) // 2}.conv"),
    (r"\bfine_convs\.(\d)", lambda m: f"gff_convs.{int(m[1]) // 2}.conv"),
    (r"\bdsgat\.to_nodes", "gff_convs.2.conv.conv"),
    (r"\bdsgat\.heads\.(\d+)", r"gff_convs.2.attention_\1"),
    (r"\bdsgat\.output", "gff_convs.2.out_att"),
    (r"\bdsgat\.to_map", "gff_convs.2.deconv"),
    (r"\.projection$", ".W"),
    (r"\.scorer$", ".a"),
    (r"\bstages\.(\d)\.predictor", r"stage_lcf_logits.\1"),
    (r"\bfine_predictor\b", "stage_lcf_logits.2"),
    (r"\bfine_projection\b", "gff_transform_in"),
    (r"\bfuse\b", "fuse_conv.0"),
    (r"\bcontext\.branches\.(\d)", lambda m: f"fuse_conv.1.dilation_conv_{int(m[1]) + 1}.conv"),
    (r"\bcontext\.merge", "fuse_conv.1.merge_conv.conv"),
    (r"\breduce\b", "fuse_transform_out"),
]

_VIT_UWA: Rules = [
    (r"^backbone\.vit\b", "backbone"),
    (r"\bls(\d)\.gamma", r"gamma\1"),
    (r"\bdetail\.levels\.0\.(\d)(\.norm)?", lambda m: f"dam.stem.{3 * int(m[1]) + bool(m[2])}"),
    (r"\bdetail\.levels\.(\d)(\.norm)?", lambda m: f"dam.conv{int(m[1]) + 1}.{int(bool(m[2]))}"),
    (r"\bdetail\.outputs\.(\d)", lambda m: f"dam.fc{int(m[1]) + 1}"),
    (r"\bdifferences\.angular", "conv1_1.conv"),
    (r"\bordinary\b", "conv1_2"),
    (r"\binjectors\.(\d+)", r"interactions.\1.VCIM_da1"),
    (r"\bextractors\.(\d+)", r"interactions.\1.VCIM_da2"),
    (r"\bsource_norm\b", "feat_norm"),
    (r"\bmlp\.conv\b", "mlp.dwconv.dwconv"),
    (r"^backbone\.norms\.(\d)", lambda m: f"backbone.norm{int(m[1]) + 1}"),
]

_UPERNET: Rules = [
    (r"^head\.pools\.(\d)\.1", r"decode_head.psp_modules.\1.1.conv"),
    (r"^head\.bottleneck", "decode_head.bottleneck.conv"),
    (r"^head\.laterals\.(\d)", r"decode_head.lateral_convs.\1.conv"),
    (r"^head\.outputs\.(\d)", r"decode_head.fpn_convs.\1.conv"),
    (r"^head\.classifier\.0", "decode_head.fpn_bottleneck.conv"),
    (r"^head\.classifier\.2", "decode_head.conv_seg"),
    (r"^head\.auxiliary\.0", "auxiliary_head.convs.0.conv"),
    (r"^head\.auxiliary\.2", "auxiliary_head.conv_seg"),
    (r"\bconv\.norm\b", "bn"),
]

_ONE_STAGE: Rules = [
    (r"^backbone\.top_block\.p(\d)", lambda m: f"neck.fpn_convs.{int(m[1]) - 3}.conv"),
    (r"^head\.class_tower\.(\d)", r"bbox_head.cls_convs.\1.conv"),
    (r"^head\.box_tower\.(\d)", r"bbox_head.reg_convs.\1.conv"),
    (r"^(bbox_head\..*)\.conv\.norm\b", r"\1.gn"),
    (r"^head\.centredness", "bbox_head.atss_centerness"),
    (r"^head\.scales\.(\d)", r"bbox_head.scales.\1.scale"),
]

_MASK2FORMER: Rules = [
    (r"\binput_convs\.(\d)", r"input_convs.\1.conv"),
    (r"(?<=pixel_decoder\.)(lateral|output)\b", r"\1_convs.0.conv"),
    (r"(pixel_decoder\..*)\.conv\.norm\b", r"\1.gn"),
    (r"(?<=pixel_decoder\.)layers", "encoder.layers"),
    (r"^head\.(layers|post_norm)", r"head.transformer_decoder.\1"),
    (r"\.attention\.", ".attentions.0."),
    (r"\bcross_attention\b", "attentions.0.attn"),
    (r"\bself_attention\b", "attentions.1.attn"),
    (r"\bfeed_forward\.0", "ffns.0.layers.0.0"),
    (r"\bfeed_forward\.2", "ffns.0.layers.1"),
]

# From ViT-UWA's names to those of ViT-Adapter, on which it is based.
_VIT_ADAPTER: Rules = [
    (r"\bdam\b", "spm"),
    (r"VCIM_da1", "injector"),
    (r"VCIM_da2", "extractor"),
    (r"(extractor.*)\.mlp", r"\1.ffn"),
]

PUBLISHED_RULES: Rules = [
    *_DETECTOR,
    *RESNET_RULES,
    *_WATERMASK,
    *_VIT_UWA,
    *_ONE_STAGE,
    *_MASK2FORMER,
    *_UPERNET,
    (r"^head\.", "decode_head."),
]


def select_published_rules(keys: Iterable[str]) -> Rules:
    """Return the rules for a published checkpoint, including those that depend on its ``keys``."""
    key_listing = "\n".join(keys)
    model_rules: list[Rule] = []
    if stage_match := re.search(r"interactions\.(\d+)\.extra_", key_listing):
        last_stage = int(stage_match[1])
        model_rules += [
            (
                rf"\bextractors\.{last_stage + 1 + extra}\b",
                f"interactions.{last_stage}.extra_VCIM_da2s.{extra}",
            )
            for extra in (0, 1)
        ]
    if "gamma_1" in key_listing:  # BEiT
        model_rules.append((r"\bls(\d)\.gamma", r"gamma_\1"))
    if head_match := re.search(
        r"bbox_head\.(atss|gfl)_", key_listing
    ):  # whose pyramid starts at stride 8
        model_rules += [
            (r"^(backbone\.fpn_[a-z]+)(\d)", lambda m: f"{m[1]}{int(m[2]) - 1}"),
            (r"^head\.class_logits", f"bbox_head.{head_match[1]}_cls"),
            (r"^head\.box_outputs", f"bbox_head.{head_match[1]}_reg"),
        ]
    return [*model_rules, *PUBLISHED_RULES, *(_VIT_ADAPTER if ".spm." in key_listing else ())]


def translate_key(key: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key
