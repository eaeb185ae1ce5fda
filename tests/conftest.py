import shutil

import pytest
import torch
from helpers import TINY, edit_coco, wbdetr

from wbdetr.datasets.shapes import generate_shapes

SPARSE_IDS = {1: 90, 2: 3, 3: 17}
AWKWARD_NAMES = {1: "<script>", 2: "dañado", 3: "$5 to $9"}


@pytest.fixture(autouse=True)
def seeded_and_elsewhere(tmp_path, monkeypatch):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Ten training and five validation images, with ids and names as awkward as users' are."""

    def rename(coco):
        coco["categories"] = [{"id": SPARSE_IDS[n], "name": name} for n, name in AWKWARD_NAMES.items()]
        for row in coco["annotations"]:
            row["category_id"] = SPARSE_IDS[row["category_id"]]

    folder = tmp_path_factory.mktemp("data") / "shapes"
    generate_shapes(folder, train=10, val=5, size=(72, 96))
    for split in ("train", "val"):
        edit_coco(folder, split, rename)
    return folder


@pytest.fixture
def own_shapes(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "own_shapes")


@pytest.fixture(scope="session")
def tiny_run(shapes, tmp_path_factory):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("runs") / "tiny"
    assert wbdetr(cfg=TINY, data=shapes, output_dir=folder) == 0
    return folder


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """The data and the run of a `quick` model that has really learned to find shapes."""

    def rename(coco):
        coco["categories"] = [{"id": number, "name": name} for number, name in AWKWARD_NAMES.items()]

    data, run = tmp_path_factory.mktemp("data") / "shapes", tmp_path_factory.mktemp("runs") / "learned"
    generate_shapes(data, train=200, val=20, size=(72, 96))
    for split in ("train", "val"):
        edit_coco(data, split, rename)
    assert wbdetr(cfg="quick", data=data, image_size=128, epochs=20, output_dir=run, device="cpu") == 0
    return data, run
