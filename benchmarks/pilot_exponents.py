"""What bf16 does to the Performer's exponents at the paper's size, 13,400 tokens, and what fp32 would cost.

    python benchmarks/pilot_exponents.py PHOTO

The queries, keys and values are those of config.yaml's first layer, untrained. Training may lengthen queries and keys,
so longer ones are tried too. A difference is the norm of the output's change over the norm of the output.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import print_table
from PIL import Image
from pilot_plugin import Fp32Performer
from torch import Tensor

from wbdetr import Config, build_model
from wbdetr.models.attention import PerformerAttention
from wbdetr.util.device import autocast, pick_device, tune_process
from wbdetr.util.structures import ImageBatch

HEIGHT, WIDTH = 800, 1066
LENGTHS = (1, 2, 4)
SOFTMAX_EVERY = 25  # Exact attention is slow, so it is taken for one query in this many.
REPEATS = 9


@torch.no_grad()
def first_performer(photo: Path, device: torch.device) -> tuple[PerformerAttention, list[Tensor]]:
    """The layer, and its q, k and v [1, heads, tokens, head width] in bf16."""
    torch.manual_seed(0)
    model = build_model(Config(), 80).to(device).eval()
    layer = next(module for module in model.modules() if isinstance(module, PerformerAttention))
    inputs: list[Tensor] = []
    for projection in (layer.query, layer.key, layer.value):
        projection.register_forward_hook(lambda _module, _input, output: inputs.append(layer.split_heads(output)))
    picture = Image.open(photo).convert("RGB").resize((WIDTH, HEIGHT))
    pixels = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8).view(HEIGHT, WIDTH, 3)
    with autocast(device, torch.bfloat16):
        model(ImageBatch.of([pixels]).to(device))
    return layer, inputs


def attend(layer: PerformerAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with autocast(q.device, torch.bfloat16):
        return layer.attend(q, k, v, None).float()


def difference(output: Tensor, reference: Tensor) -> str:
    return f"{(output - reference).norm() / reference.norm():.1%}"


def milliseconds(layer: PerformerAttention, inputs: list[Tensor]) -> float:
    """Forward and backward. On a CPU it is processor time, which other jobs do not stretch."""
    clock = time.process_time if inputs[0].device.type == "cpu" else time.perf_counter
    leaves = [each.detach().requires_grad_() for each in inputs]
    started = clock()
    gradients = torch.autograd.grad(attend(layer, *leaves).sum(), leaves)
    gradients[0].flatten()[0].item()  # Waits for a GPU.
    return 1000 * (clock() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    photo = parser.parse_args().photo
    tune_process()
    bf16, (q, k, v) = first_performer(photo, pick_device("auto"))
    fp32 = copy.deepcopy(bf16)
    fp32.__class__ = Fp32Performer
    redrawn = copy.deepcopy(fp32)
    redrawn.redraw(torch.Generator().manual_seed(1))

    rows = []
    for length in LENGTHS:
        rounded, precise, other = (attend(layer, q * length, k * length, v) for layer in (bf16, fp32, redrawn))
        few = q[:, :, ::SOFTMAX_EVERY]
        exact = F.scaled_dot_product_attention(few.float() * length, k.float() * length, v.float())
        pairs = (rounded, precise), (other, precise), (precise[:, :, ::SOFTMAX_EVERY], exact)
        rows.append([f"{length}×", *(difference(*pair) for pair in pairs)])
    print_table(["Length of q and k", "bf16 against fp32", "After a redraw", "Performer against softmax"], rows)

    times = [[milliseconds(layer, [q, k, v]) for layer in (bf16, fp32)] for _ in range(REPEATS)]
    in_bf16, in_fp32 = map(statistics.median, zip(*times, strict=True))
    print(f"{k.shape[2]:,} tokens, forward and backward: {in_bf16:.1f} ms in bf16 and {in_fp32:.1f} ms in fp32.")


if __name__ == "__main__":
    main()
