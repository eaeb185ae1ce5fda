import os
import shutil

import pytest
import torch
from helpers import TINY, edit_coco, shaken, wbdetr
from PIL import Image, ImageDraw

from wbdetr.datasets.shapes import generate_shapes

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

SPARSE_IDS = {1: 90, 2: 3, 3: 17}
AWKWARD_NAMES = {1: "<script>", 2: "dañado", 3: "$5 to $9"}
# Any other skip would let a broken product pass.
REASONS_TO_SKIP = ("needs a download", "needs a CUDA GPU", "needs two GPUs", "needs the real data set")


def fail_an_unexplained_skip(report):
    if report.skipped and not any(reason in str(report.longrepr) for reason in REASONS_TO_SKIP):
        report.outcome, report.longrepr = "failed", f"A test may skip only if it {REASONS_TO_SKIP}: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_an_unexplained_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_an_unexplained_skip((yield))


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


@pytest.fixture(scope="session")
def tiny_sam(tmp_path_factory):
    """The folder of a random SAM with one windowed and one global layer, on images of 64 pixels."""
    import transformers

    sizes = {"image_size": 64, "patch_size": 8}
    vision = {"hidden_size": 32, "output_channels": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 64}
    vision |= {"window_size": 3, "global_attn_indexes": [1], "num_pos_feats": 16, **sizes}
    decoder = {"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 16}
    config = transformers.SamConfig(
        vision_config=vision, prompt_encoder_config={"hidden_size": 32, **sizes}, mask_decoder_config=decoder
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("sam")
    sam = shaken(transformers.SamModel(config), size=0.2)
    torch.nn.init.normal_(sam.shared_image_embedding.positional_embedding)  # As in the real one: smooth waves.
    sam.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def rings(tmp_path_factory):
    """Five training and two test photos of a ring, of several sizes, with their masks."""
    folder = tmp_path_factory.mktemp("rings")
    for number in range(7):
        size, box = (90 + 6 * number, 80), (10 + 3 * number, 8 + number, 70 + 2 * number, 70)
        for kind, background, colour in (("images", "white", (200, 150, 40)), ("masks", "black", "white")):
            path = folder / ("train" if number < 5 else "test") / kind / f"ring{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            picture = Image.new("RGB", size, background)
            ImageDraw.Draw(picture).ellipse(box, outline=colour, width=14)
            picture.save(path)
    return folder


@pytest.fixture(scope="session")
def cards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cards") / "cards"
    assert wbdetr("cards", "generate", output_dir=folder, train=8, val=4) == 0
    return folder
