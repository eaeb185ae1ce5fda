"""Decoded photos, in memory and on disk."""

import pickle

import pytest
import torch
from helpers import tiny_config

from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.datasets.loading import cache
from wbdetr.datasets.loading.detection import train_loader
from wbdetr.datasets.tiles import cut_into_tiles


@pytest.mark.parametrize("augment", ["mosaic", "detr"])
def test_tiled_photos_that_outgrow_memory_are_still_decoded_once(shapes, augment, monkeypatch):
    table, decoded, load_pixels = cut_into_tiles(open_dataset(shapes).splits["train"], 48), [], cache.load_pixels
    config = tiny_config(tile=48, augment=augment, mosaic=1)

    def two_epochs():
        loader = train_loader(table, config, torch.device("cpu"))
        steps = (step for epoch in range(2) for step in loader.steps(epoch, 0, lambda _: 0.0))
        return [batch.inputs.pixels for step in steps for batch in step]

    in_memory = two_epochs()
    monkeypatch.setattr(cache, "MEMORY_BYTES", 1000)
    monkeypatch.setattr(cache, "load_pixels", lambda path, scale: decoded.append(path) or load_pixels(path, scale))
    assert all(map(torch.equal, two_epochs(), in_memory))
    assert sorted(decoded) == sorted(set(table.paths.tolist()))


def test_a_spawned_worker_gets_an_empty_cache_and_not_a_copy(shapes):
    table = open_dataset(shapes).splits["train"]
    images = cache.DecodedImages(table, torch.ones(len(table)).numpy())
    first = images[0]
    assert len(pickle.dumps(images)) < images.offsets[-1] / 10
    assert torch.equal(pickle.loads(pickle.dumps(images))[0], first)
