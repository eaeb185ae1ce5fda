"""macOS, Windows and machines with no network."""

import multiprocessing
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import huggingface_hub
import pytest
import torch
from helpers import BOX_AWARE, ONE_THREAD, ROOT, TINY, saved, wbdetr

from wbdetr.datasets.loading import loaders
from wbdetr.models.download import REVISIONS, DownloadError, download
from wbdetr.util import device
from wbdetr.util.errors import UserError

CPU = torch.device("cpu")
SCRIPT = """
import multiprocessing, runpy
runpy.run_path({main!r})
multiprocessing.set_start_method("spawn", force=True)
print("the script runs")
import wbdetr
wbdetr.train(cfg={cfg!r}, data={data!r}, output_dir="run", num_workers=1)
"""


def test_a_script_with_no_main_guard_trains_where_workers_are_spawned(shapes, tiny_run, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(main=str(ROOT / "main.py"), cfg=str(TINY), data=str(shapes)))
    output = subprocess.check_output([sys.executable, "script.py"], env=ONE_THREAD | {"PYTHONPATH": ""}, text=True)
    assert output.count("the script runs") == 1
    torch.testing.assert_close(saved("run")["model"], saved(tiny_run)["model"])


def own_samples(module, large=False):
    return type("Own", (), {"__module__": module, "too_large_to_copy": lambda self: large})()


@pytest.mark.parametrize(("method", "workers"), [("fork", 1), ("forkserver", 1), ("spawn", 0)])
def test_a_large_cache_is_never_copied_to_workers(monkeypatch, method, workers):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: method)
    loader = loaders.Workers(own_samples("elsewhere", large=True), 1, CPU)._loader
    assert loader.num_workers == workers
    assert not workers or loader.multiprocessing_context.get_start_method() == "fork"


def test_samples_that_the_script_defines_keep_the_script(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "spawn")
    script = sys.modules["__main__"]
    for module, kept in (("__main__", True), ("elsewhere", False)):
        loader = loaders.Workers(own_samples(module), 1, CPU)._loader
        with loaders._without_the_users_script(loader):
            assert (sys.modules["__main__"] is script) == kept
        assert sys.modules["__main__"] is script


@pytest.mark.parametrize("project", ["cards", "segment", "wheat"])
def test_the_projects_samples_survive_the_trip_to_a_spawned_worker(project, request, monkeypatch):
    sent, start = [], loaders.Workers.__init__

    def send(workers, samples, *more):
        sent.append(ForkingPickler.loads(ForkingPickler.dumps(samples)))
        start(workers, sent[-1], *more)

    monkeypatch.setattr(loaders.Workers, "__init__", send)
    data = request.getfixturevalue
    if project == "cards":
        words = ["train", "--data", data("cards")]
    elif project == "segment":
        words = ["train", "--data", data("rings"), "--base", data("tiny_sam"), "--targets", "decoder"]
    else:
        words = ["pretrain", "--wheat", data("shapes") / "train2017", "--others", data("shapes") / "val2017"]
        words += ["--darknet_width", 2, "--image_size", 64]
    assert wbdetr(project, *words, epochs=1, device="cpu") == 0 and len(sent) == 2


@pytest.fixture
def old_mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(device, "has_grid_sample_backward", lambda name: False)


def test_auto_takes_mps_wherever_it_works(old_mac, monkeypatch):
    assert device.pick_device("auto").type == device.pick_device("mps").type == "mps"
    assert device.pick_device("auto", trains_grid_sample=True).type == "cpu"
    monkeypatch.setattr(device, "has_grid_sample_backward", lambda name: True)
    assert device.pick_device("auto", trains_grid_sample=True).type == "mps"


def test_models_that_need_the_missing_kernel_train_on_the_cpu_or_say_why_not(old_mac, shapes, cards, capsys):
    assert wbdetr(cfg=TINY, data=shapes, epochs=1, device="auto", **BOX_AWARE) == 0
    assert "1 x cpu" in capsys.readouterr().out
    assert wbdetr(cfg=TINY, data=shapes, device="mps", **BOX_AWARE) == 2
    assert wbdetr("cards", "train", data=cards, device="mps") == 2
    assert capsys.readouterr().err.count("torch 2.13") == 2


def test_the_probe_tries_the_backward_pass(monkeypatch):
    class ForwardOnly(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    with torch.no_grad():
        assert device.has_grid_sample_backward("cpu")
    monkeypatch.setattr(torch.nn.functional, "grid_sample", lambda x, *_, **__: ForwardOnly.apply(x))
    assert not device.has_grid_sample_backward("cpu")


def test_downloads_are_pinned(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, name, revision: revision)
    assert all(len(download(repository, "config.json")) == 40 for repository in REVISIONS)
    assert download("someone/else", "config.json") is None


def test_an_offline_machine_is_told_what_to_fetch(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(DownloadError, match=r"hf download facebook/detr-resnet-50 config\.json --revision 1d5f"):
        download("facebook/detr-resnet-50", "config.json")
    with pytest.raises(UserError, match="neither a path nor a model") as caught:
        download("no/such/folder", "config.json")
    assert not isinstance(caught.value, DownloadError)
