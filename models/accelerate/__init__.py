"""All that is only there for speed or memory. The commands and `wbdetr.load` apply it; `build_model` does not.

`accelerate` is for running in PyTorch. `streamline.py`, with `encoder.py` and `decoder.py`, is for export.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ...settings.config import Config
from ...util.errors import UserError
from ..attention import PerformerAttention
from ..elements import Head
from ..lie_t2t import LIET2T
from ..set_detector import SetDetector
from ..tokeniser import Normalise
from ..transformer import EncoderLayer
from .cuda_graphs import use_cuda_graphs
from .modules import FASTER, FastLinear


def accelerate[M: nn.Module](model: M, config: Config | None = None) -> M:
    """Puts in the fast paths, in place, with the same parameters. Call it once the model is on its device.

    `config` may ask for more: `grad_checkpoint`, `compile` or `cuda_graphs`.
    """
    # Another network's own layers may count on staying in fp32, so it gets only the fast normalisation.
    faster: dict[type[nn.Module], type[nn.Module]]
    faster = FASTER if isinstance(model, SetDetector) else {Normalise: FASTER[Normalise]}
    for module in _replaceable(model):
        has_no_bias = isinstance(module, nn.Linear) and module.bias is None
        if type(module) in faster and not has_no_bias:  # Not a subclass, whose own `forward` must stay.
            module.__class__ = faster[type(module)]
    if config is None:
        return model
    recompute = config.get("grad_checkpoint", False)
    if (config.compile or config.cuda_graphs) and not isinstance(model, SetDetector):
        raise UserError(f"--compile and --cuda_graphs are for WB-DETR and DETR, not {config.model}.")
    if config.cuda_graphs and (config.compile or recompute):
        raise UserError("--cuda_graphs does not combine with --compile or --grad_checkpoint.")
    for module in model.modules() if recompute else ():
        if isinstance(module, EncoderLayer | LIET2T):
            module.forward = partial(_recomputed, module)  # type: ignore[method-assign]
    if config.compile:
        compile_encoder(model)
    if config.cuda_graphs:
        use_cuda_graphs(model)
    return model


def freeze[M: nn.Module](model: M, dtype: torch.dtype) -> M:
    """For inference only. Casts the matrices now, which autocast would do again on every call."""
    for module in model.modules():
        if isinstance(module, FastLinear | nn.Conv2d):
            module.to(dtype)
    return model.eval().requires_grad_(False)


def compile_encoder(model: nn.Module) -> None:
    """Layer by layer, so that layers of one kind share their code, and for images of any size.

    On a CPU only the Performer's chain of elementwise steps gains. The rest would lose its cache-sized pieces.
    """
    on_cpu = next(model.parameters()).device.type == "cpu"
    for module in model.modules():
        if on_cpu and isinstance(module, PerformerAttention):
            module.attend = torch.compile(module.attend, dynamic=True)  # type: ignore[method-assign]
        elif not on_cpu and isinstance(module, EncoderLayer):
            module.compile(dynamic=True)


def _replaceable(module: nn.Module) -> Iterator[nn.Module]:
    """All but the heads, which stay in fp32."""
    yield module
    for child in module.children():
        if not isinstance(child, Head):
            yield from _replaceable(child)


def _recomputed(module: nn.Module, *inputs: Any) -> Any:
    forward = partial(type(module).forward, module)
    return checkpoint(forward, *inputs, use_reentrant=False) if module.training else forward(*inputs)
