"""Import OpenVINO without its model converter, which sends telemetry to Intel on import."""

import sys

_CONVERTER = "openvino.tools.ovc"
_is_blocked = sys.modules.setdefault(_CONVERTER, None) is None  # type: ignore[arg-type]
import openvino  # noqa: E402
from openvino import opset13 as opset  # noqa: E402

if _is_blocked:
    del sys.modules[_CONVERTER]

__all__ = ["openvino", "opset"]
