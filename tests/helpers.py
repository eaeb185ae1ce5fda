import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
runpy.run_path(str(ROOT / "main.py"))  # Tests always run this checkout, installed or not.

from wbdetr import Config, build_model  # noqa: E402
from wbdetr.commands.dispatch import main  # noqa: E402
from wbdetr.models.download import DownloadError, download_model  # noqa: E402
from wbdetr.settings.resolve import read_settings  # noqa: E402
from wbdetr.util.structures import Instances  # noqa: E402

TINY = ROOT / "tests/tiny.yaml"
REAL_DATA = Path(os.environ.get("WBDETR_TEST_DATA", ROOT.parent / "shared/data"))
BOX_AWARE = {"decoder": "box_aware", "decoder_levels": 2}
AFFINITY = BOX_AWARE | {"affinity_samples": 5, "pyramid_layers": 1, "near_misses": 3}
RETINANET = {"model": "retinanet", "resnet_depth": 18, "hidden_dim": 16, "anchor_size": 24}
WHEATLO = {"model": "wheatlo", "darknet_width": 2}
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def real(name):
    if not (REAL_DATA / name).exists():
        pytest.skip(f"needs the real data set {name}; set WBDETR_TEST_DATA to the folder that holds it")
    return REAL_DATA / name


def downloaded(repository):
    try:
        return download_model(repository)
    except DownloadError as error:
        pytest.skip(f"needs a download: {error}")


def tiny_config(**settings):
    return Config.selected(read_settings(TINY) | settings)


def tiny_model(classes=3, **settings):
    torch.manual_seed(0)
    return build_model(tiny_config(**settings), 1 if settings.get("model") == "wheatlo" else classes)


def shaken(model, size=0.02):
    """Fresh heads answer nearly alike for every query, which would hide faults."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += size * torch.randn_like(parameter)
    return model


def noise(height, width, seed=0):
    return torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def objects(count, height=40, width=40, classes=3):
    corners = torch.rand(count, 2, 2).sort(dim=1).values * torch.tensor([width - 2, height - 2])
    boxes = corners.flatten(1) + torch.tensor([0, 0, 2, 2])
    points = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].view(count, 4, 2)  # A point element reads the first.
    return Instances(boxes, torch.randint(classes, (count,)), points=points)


def flags(**settings):
    return [str(word) for name, value in settings.items() for word in (f"--{name}", value)]


def wbdetr(*words, **settings):
    """Runs a command in this process, and returns its exit code."""
    return main([*map(str, words), *flags(**settings)])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(processes, module="torch.distributed.run", nodes=1, node=0, port=None):
    places = flags(nproc_per_node=processes, nnodes=nodes, node_rank=node, master_addr="127.0.0.1")
    return ["-m", module, *places, "--master_port", str(port or free_port())]


def start(*words, through=(), fault="", **settings):
    """Starts a real process, in a group of its own. `fault` is one of those in faulty.py."""
    script = ROOT / ("tests/faulty.py" if fault else "main.py")
    command = [sys.executable, *through, str(script), *map(str, words), *flags(**settings)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.Popen(command, env=ONE_THREAD | {"FAULT": fault}, **options)


def finish(process, code=0):
    """Waits, checks the exit code (None for any failure), and returns the output."""
    try:
        output = process.communicate(timeout=240)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise
    assert process.returncode != 0 if code is None else process.returncode == code, output
    return output


def saved(run, name="checkpoint.pth"):
    return torch.load(Path(run) / name, weights_only=True)


def log_of(run):
    return [json.loads(line) for line in (Path(run) / "log.txt").read_text().splitlines()]


def edit_coco(folder, split, change):
    path = Path(folder) / f"annotations/instances_{split}2017.json"
    coco = json.loads(path.read_text())
    change(coco)
    path.write_text(json.dumps(coco))
