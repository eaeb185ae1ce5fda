"""What training and evaluation both do first: join the processes, and open the data."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..datasets.checking import Dataset
from ..datasets.discover import open_dataset
from ..util import distributed
from ..util.config import Config
from ..util.console import say, warn
from ..util.device import explaining_memory, pick_device, pick_dtype


@contextmanager
def launched(config: Config) -> Iterator[tuple[torch.device, torch.dtype]]:
    """Gives this process's device and precision. The caller's random state is as it was afterwards."""
    device = pick_device(config.device)
    with (
        distributed.process_group(device, config.dist_url, config.world_size),
        explaining_memory(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        yield device, pick_dtype(config.precision, device)


def load_data(config: Config) -> Dataset:
    """One process reads and checks the files. The others get its arrays."""
    dataset = distributed.from_main(open_dataset(config.coco_path, config.images) if distributed.is_main() else None)
    assert dataset is not None
    counts = ", ".join(f"{len(table):,} {name}" for name, table in dataset.splits.items())
    labelled = ", model-labelled" if dataset.model_labelled else ""
    say(f"Data: {dataset.description}{labelled}. Images: {counts or 'none'}. Classes: {len(dataset.classes)}.")
    for note in dataset.notes:
        say(note)
    for warning in dataset.warnings:
        warn(warning)
    return dataset
