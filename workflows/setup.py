"""What training and evaluation both do first: join the processes, and open the data."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from ..datasets.checking import Dataset
from ..datasets.discover import announce, open_dataset
from ..util import distributed
from ..util.config import Config
from ..util.device import explaining_memory, pick_device, pick_dtype


@contextmanager
def launched(config: Config) -> Iterator[tuple[torch.device, torch.dtype]]:
    """Gives this process's device and precision. The caller's random state is as it was afterwards."""
    device = pick_device(config.device)
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        distributed.process_group(device, config.dist_url, config.world_size),
        explaining_memory(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        yield device, pick_dtype(config.precision, device)


def load_data(config: Config, only: str = "") -> Dataset:
    """One process reads and checks the files. The others get its arrays."""
    dataset = open_dataset(config.coco_path, config.images, only) if distributed.is_main() else None
    dataset = distributed.from_main(dataset)
    assert dataset is not None
    return announce(dataset)
