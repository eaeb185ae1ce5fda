"""From a torch.export program to an ONNX model."""

import logging
import warnings

import torch

from ...util.errors import import_extra
from .description import INPUT, LOGITS

FREE_AXES = ("batch", "height", "width")


def to_onnx(program: torch.export.ExportedProgram, names: list[str], description: dict[str, str]) -> bytes:
    """`names` are those of the program's outputs."""
    import_extra("onnxscript", "onnx")
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            free = (dict(enumerate(FREE_AXES)),) if program.range_constraints else None
            result = torch.onnx.export(
                program, input_names=[INPUT], output_names=names, dynamic_shapes=free, verbose=False
            )
    finally:
        exporter_log.setLevel(level)
    assert result is not None
    for node in result.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported.
    result.model.metadata_props.update(description)
    model = result.model_proto
    if names[-1] == LOGITS:  # It stays in the graph, for scoring, but a client need not know of it.
        model.graph.value_info.append(model.graph.output.pop())
    return model.SerializeToString()


def export(*arguments: object) -> object:
    from . import writing

    return writing.export(*arguments)  # type: ignore[arg-type]
