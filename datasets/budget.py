"""For a model with a frozen ViT: the input size and the cached views that a run's time and memory allow.

The costs are those of one recent core in bf16. Nothing is timed, so a command always means the same on one machine.
"""

import math
from dataclasses import dataclass

import numpy as np

from .loading.features import VIEWS
from .table import AnnotationTable

PATCH, BYTES_A_TOKEN = 16, 1152
VIT_SECONDS_A_TOKEN, TOKENS_THAT_DOUBLE_IT = 1.6e-4, 2300  # Attention costs the square of the tokens.
STEP_SECONDS_AN_IMAGE, STEP_SECONDS_A_TOKEN = 0.008, 6e-5
GPU_SPEEDUP = 20
SPEED_IN_FP32, THREAD_EXPONENT, MOST_THREADS = 0.3, 0.8, 8  # A CPU without bf16 is an older one, too.
# The most of a run that filling the cache may take, for each number of views. One view has no mirror image.
FILL_SHARE_BY_VIEWS = {6: 0.2, 4: 0.25, 2: 0.4, 1: 0.45}
MEDIAN_OBJECT_PIXELS = 48
LONG_SIDE_RANGE = (288, 640)
MOST_ENLARGEMENT = 1.5
LEAST_PASSES = 6  # Down to this, more pixels are worth more than more passes over the data.


def cpu_speed(bf16: bool, threads: int) -> float:
    """As a multiple of that core's."""
    return (1 if bf16 else SPEED_IN_FP32) * min(threads, MOST_THREADS) ** THREAD_EXPONENT


def vit_seconds(tokens: np.ndarray) -> float:
    """For its forward pass over images [n] with these numbers of tokens."""
    return float((VIT_SECONDS_A_TOKEN * tokens * (1 + tokens / TOKENS_THAT_DOUBLE_IT)).sum())


def step_seconds(tokens: np.ndarray) -> float:
    """For training all but the ViT on them."""
    return float((STEP_SECONDS_AN_IMAGE + STEP_SECONDS_A_TOKEN * tokens).sum())


def wanted_side(table: AnnotationTable, median_object: float) -> int:
    """The largest long side that helps. `median_object` is a share of its image's."""
    least, most = LONG_SIDE_RANGE
    native = MOST_ENLARGEMENT * float(np.median(table.sizes.max(1)))
    return 32 * math.ceil(min(max(MEDIAN_OBJECT_PIXELS / median_object, least), native, most) / 32)


@dataclass(frozen=True)
class Budget:
    table: AnnotationTable
    epochs: float  # Either may be infinite.
    minutes: float
    cache_gb: float  # 0 where the ViT runs in every step.
    on_gpu: bool

    def tokens(self, short_side: int, long_side: int) -> np.ndarray:
        """[images], at these limits on the input's size."""
        sizes = self.table.sizes
        scales = np.minimum(short_side / sizes.min(1), long_side / sizes.max(1))
        return np.ceil(sizes * scales[:, None] / PATCH).prod(1)

    def _fill_seconds(self, tokens: np.ndarray, views: int) -> float:
        return sum(vit_seconds(tokens * view.zoom**2) for view in VIEWS[:views])

    def _epoch_seconds(self, tokens: np.ndarray, views: int) -> float:
        return (step_seconds(tokens) + (0 if views else vit_seconds(tokens))) / (GPU_SPEEDUP if self.on_gpu else 1)

    def fits_in_memory(self, tokens: np.ndarray, views: int) -> bool:
        return BYTES_A_TOKEN * tokens.sum() * sum(view.zoom**2 for view in VIEWS[:views]) <= 1e9 * self.cache_gb

    def views(self, tokens: np.ndarray) -> int:
        """As many as pay for themselves. A GPU runs the ViT on the augmented images instead."""
        for views, share in () if self.on_gpu else FILL_SHARE_BY_VIEWS.items():
            fill = self._fill_seconds(tokens, views)
            whole = min(60 * self.minutes, fill + self.epochs * self._epoch_seconds(tokens, views))
            if views == 1 and self.epochs > 1:  # The ViT would cost as much in every epoch.
                whole = 60 * self.minutes
            if fill <= share * whole and self.fits_in_memory(tokens, views):
                return views
        return 0

    def passes(self, tokens: np.ndarray) -> float:
        """Over the data, that the time allows."""
        views = self.views(tokens)
        return (60 * self.minutes - self._fill_seconds(tokens, views)) / self._epoch_seconds(tokens, views)

    def long_side(self, wanted: int) -> int:
        """The largest, up to that, which the time allows."""
        least = LONG_SIDE_RANGE[0]
        for side in range(wanted, least, -32):
            tokens = self.tokens(side, side)
            views, is_timed = self.views(tokens), math.isfinite(self.minutes)
            # Without a cache and without a time limit, a CPU would take hours over large inputs.
            affordable = views >= 2 or (views == 0 and (is_timed or self.on_gpu or not self.cache_gb))
            if affordable and self.passes(tokens) >= LEAST_PASSES:
                return side
        return min(wanted, least)
