"""Images decoded once. A step then costs the same however many photos there are, and however large."""

import shutil
import tempfile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..images import load_pixels, resize
from ..table import AnnotationTable

MEMORY_BYTES = 1 << 30
DISK_SHARE = 0.5  # of the free space where temporary files go


class DecodedImages:
    """Each of a table's files at a share of its size: in memory or, past `MEMORY_BYTES`, in a temporary file."""

    def __init__(self, table: AnnotationTable, scales: np.ndarray) -> None:
        """`scales` is [images]. The tiles of one file share its pixels."""
        self.paths, first, self.file_of = np.unique(table.paths, return_index=True, return_inverse=True)
        self.scales = scales[first]
        extents = np.array([table.window(image)[1][::-1] for image in first])
        self.sizes = np.ceil(extents * self.scales[:, None]).astype(np.int64)  # [files, 2], height and width
        # The first bytes say which files are decoded. Forked workers share a temporary file, and so each other's work.
        self.offsets = len(first) + np.concatenate([[0], np.cumsum(3 * self.sizes.prod(1))])
        self._bytes: np.ndarray | None = None

    def fits_in_memory(self) -> bool:
        return self.offsets[-1] <= MEMORY_BYTES

    def fits_on_disk(self) -> bool:
        return self.offsets[-1] <= DISK_SHARE * shutil.disk_usage(tempfile.gettempdir()).free

    def store(self) -> np.ndarray:
        if self._bytes is None:
            if self.fits_in_memory():
                self._bytes = np.zeros(self.offsets[-1], np.uint8)
            else:
                with tempfile.TemporaryFile() as file:  # It has no name, so not even a killed run leaves it behind.
                    self._bytes = np.memmap(file, np.uint8, "w+", shape=int(self.offsets[-1]))
        return self._bytes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bytes": None}

    def __getitem__(self, image: int) -> Tensor:
        """[h, w, 3] bytes of the whole file that holds the image."""
        store, file = self.store(), self.file_of[image]
        height, width = self.sizes[file].tolist()
        pixels = torch.from_numpy(store[self.offsets[file] : self.offsets[file + 1]]).view(height, width, 3)
        if not store[file]:
            pixels.copy_(resize(load_pixels(str(self.paths[file]), self.scales[file]), (height, width)))
            store[file] = True
        return pixels
