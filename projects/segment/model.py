"""SAM as a model that the engine can train: frozen, with or without LoRA, prompted with boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...models.download import download_model
from ...models.tokeniser import Normalise
from ...util.device import send
from ...util.errors import UserError, import_extra
from ...util.interface import Losses, Trainable
from ...util.structures import ImageBatch, Inputs, Size
from .attention import attend
from .lora import add_lora
from .masks import Rle, encode

PROMPTS_AT_ONCE = 8


@dataclass(frozen=True)
class Prompts(Inputs):
    """Images whose long side is at most SAM's, and boxes on them."""

    images: Tensor  # Padded bytes [B, H, W, 3], or embeddings [B, D, h, w] that were made earlier.
    sizes: Tensor  # [B, 2], each image's own height and width
    boxes: Tensor  # [n, 4], xyxy in those pixels
    owners: Tensor  # [n], the image of each box, in rising order


@dataclass(frozen=True)
class CoarseMasks:
    logits: Tensor  # [n, side / 4, side / 4], over SAM's whole square
    prompts: Prompts


def load_sam(base: str) -> Any:
    transformers = import_extra("transformers", "segment")
    transformers.logging.disable_progress_bar()
    folder = Path(base).expanduser()
    if not folder.is_dir():
        folder = download_model(base)  # The name as typed: on Windows, `Path` turns its slash round.
    try:
        if transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).model_type != "sam":
            raise UserError(f"{base} is not a SAM model.")
        return transformers.SamModel.from_pretrained(folder, use_safetensors=True).requires_grad_(False).eval()
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load SAM from {base}: {str(error).splitlines()[0]}") from None


class Sam(Trainable):
    def __init__(self, sam: Any, dtype: torch.dtype, rank: int = 0, targets: str = "", recompute: bool = False) -> None:
        """With a `rank` of 0 it is SAM as published."""
        super().__init__()
        self.sam, self.recompute, self.normalise = sam, recompute, Normalise()
        self.side: int = sam.config.vision_config.image_size
        for layer in sam.vision_encoder.layers:
            layer.attn.forward = partial(attend, layer.attn)
            for module in layer.modules():  # They are frozen, so one cast spares autocast's on every call.
                if isinstance(module, nn.Linear):
                    module.to(dtype)
        if rank:
            add_lora(sam, rank, targets)

    def weights(self) -> dict[str, Tensor]:
        return {name: each.detach() for name, each in self.named_parameters() if each.requires_grad}

    def load_adapter(self, weights: dict[str, Tensor]) -> None:
        if {n: each.shape for n, each in weights.items()} != {n: each.shape for n, each in self.weights().items()}:
            raise UserError("The adapter does not fit this SAM. Use the base model that it was trained on.")
        self.load_state_dict(weights, strict=False)

    def embed(self, images: ImageBatch) -> Tensor:
        """[B, D, h, w]."""
        encoder, pixels = self.sam.vision_encoder, self.normalise(images).pixels
        planes = F.pad(pixels.permute(0, 3, 1, 2), (0, self.side - pixels.shape[2], 0, self.side - pixels.shape[1]))
        x = encoder.patch_embed(planes) + encoder.pos_embed
        for layer in encoder.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recompute and self.training else layer(x)
        return encoder.neck(x).float()

    def forward(self, prompts: Prompts, best_of_three: bool = False) -> CoarseMasks:
        embeddings = prompts.images
        if embeddings.dtype == torch.uint8:
            embeddings = self.embed(ImageBatch(prompts.images, prompts.sizes, padded=True))
        parts = []
        for boxes, owners in zip(
            prompts.boxes.split(PROMPTS_AT_ONCE), prompts.owners.split(PROMPTS_AT_ONCE), strict=True
        ):
            with torch.autocast(boxes.device.type, enabled=False):  # bf16 would move a prompt by several pixels.
                position = self.sam.get_image_wide_positional_embeddings().expand(len(boxes), -1, -1, -1)
                sparse, dense = self.sam.get_prompt_embeddings(input_boxes=boxes[:, None])
            masks, predicted_iou = self.sam.mask_decoder(
                embeddings[owners].float(), position, sparse, dense, best_of_three
            )
            parts.append(masks[torch.arange(len(masks)), 0, predicted_iou[:, 0].argmax(1)].float())
        return CoarseMasks(torch.cat(parts), prompts)

    def _enlarged(self, logits: Tensor, size: Sequence[int]) -> Tensor:
        """[n, h, w], over an input image of this size."""
        return F.interpolate(logits[None], (self.side, self.side), mode="bilinear")[0, :, : size[0], : size[1]]

    def count(self, targets: Sequence[Tensor]) -> list[float]:
        return [sum(map(len, targets))]

    def loss(self, raw: CoarseMasks, targets: Sequence[Tensor], totals: Sequence[float] | None = None) -> Losses:
        """Dice and cross-entropy. `targets` are each image's masks [n, h, w], from 0 to 255 in its input pixels."""
        (masks,), terms = totals or self.count(targets), []
        for coarse, target in zip(raw.logits, (mask for masks in targets for mask in masks), strict=True):
            logits, wanted = self._enlarged(coarse[None], target.shape)[0], send(target, coarse.device) / 255
            found = logits.sigmoid()
            dice = (2 * (found * wanted).sum() + 1) / (found.sum() + wanted.sum() + 1)
            terms.append(torch.stack([1 - dice, F.binary_cross_entropy_with_logits(logits, wanted)]))
        losses = Losses()
        losses["loss_dice"], losses["loss_ce"] = torch.stack(terms).sum(0) / max(masks, 1)
        return losses

    def decode(self, raw: CoarseMasks, sizes: Sequence[Size]) -> list[list[Rle]]:
        """Each image's masks at the given size, as COCO's RLE."""
        found: list[list[Rle]] = [[] for _ in sizes]
        input_sizes = raw.prompts.sizes.tolist()
        for coarse, image in zip(raw.logits.detach(), raw.prompts.owners.tolist(), strict=True):
            logits = F.interpolate(
                self._enlarged(coarse[None], input_sizes[image])[None], sizes[image], mode="bilinear"
            )
            found[image].append(encode((logits[0, 0] > 0).cpu().numpy()))
        return found
