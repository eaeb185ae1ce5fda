"""Turns gradients into new weights."""

from typing import Any, get_args

import torch
from torch import Tensor, nn

from ..settings.run import RunConfig
from ..util.errors import UserError
from ..util.interface import Role, Trainable
from .muon import Muon

SGD_MOMENTUM = 0.9


class Optimiser:
    """Clips the gradient and steps the optimisers, unless the gradient is not finite."""

    def __init__(self, model: Trainable, config: RunConfig, dtype: torch.dtype) -> None:
        by_role: dict[str, list[nn.Parameter]] = {role: [] for role in get_args(Role)}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                role = model.role_of(name)
                by_role["other" if role == "classes" and not config.peak_rate(role) else role].append(parameter)
        self.parameters = [parameter for group in by_role.values() for parameter in group]
        self.config = config
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        if config.optimizer == "muon" and by_role["hidden"]:
            self.optimizers["muon"] = Muon(by_role.pop("hidden"), config.lr, config.weight_decay, dtype)
        if by_role["vit"]:  # Its matrices differ seventyfold in size, so no one step would suit them all.
            self.optimizers["vit"] = Muon(by_role.pop("vit"), config.peak_rate("vit"), 0, dtype, relative=True)
        groups = [{"params": group, "role": role} for role, group in by_role.items() if group]
        if config.optimizer == "sgd":
            self.optimizers["sgd"] = sgd = torch.optim.SGD(groups, momentum=SGD_MOMENTUM, fused=True)
            for parameter in self.parameters:  # A first step that is skipped would leave these unwritten.
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        else:
            self.optimizers["adamw"] = torch.optim.AdamW(groups, fused=True)

    def step(self, rate_factor: float, warmup: float = 1.0) -> Tensor:
        """Returns the gradient's norm before clipping, still on the device. `rate_factor` includes `warmup`."""
        norm = nn.utils.get_total_norm([parameter.grad for parameter in self.parameters if parameter.grad is not None])
        if self.config.clip_max_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self.config.clip_max_norm, norm)
        found_inf = (~norm.isfinite()).float()
        for name, optimizer in self.optimizers.items():
            # Muon needs strong decay to keep its matrices small, and that would wear away biases and norms.
            decays = name == self.config.optimizer
            for group in optimizer.param_groups:
                role = group.get("role", "vit" if name == "vit" else "hidden")
                # The warm-up spares what was pretrained. New classes learn meanwhile, or the rest would bend to them.
                rate = self.config.peak_rate(role) * rate_factor / (warmup if role == "classes" else 1)
                group.update(lr=rate, weight_decay=self.config.weight_decay * decays)
            # GradScaler's way of having the device skip a step.
            optimizer.found_inf = found_inf  # type: ignore[attr-defined]
            optimizer.step()
            optimizer.zero_grad()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        try:
            for name, optimizer in self.optimizers.items():
                if name in saved:  # The ViT may have been frozen so far.
                    optimizer.load_state_dict(saved[name])
        except ValueError:
            raise UserError(
                "A resumed run cannot turn --lr_backbone or --class_boost on or off. Start anew with --weights."
            ) from None
