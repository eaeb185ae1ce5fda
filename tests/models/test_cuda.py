"""What only a GPU can show. `benchmarks/gpu.py` runs these."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from helpers import (
    BOX_AWARE,
    RETINANET,
    TINY,
    WHEATLO,
    downloaded,
    finish,
    launcher,
    log_of,
    noise,
    objects,
    shaken,
    start,
    tiny_config,
    tiny_model,
    wbdetr,
)
from torch.nn.parallel import DistributedDataParallel

from wbdetr import Config, accelerate, build_model
from wbdetr.models.accelerate.cuda_graphs import use_cuda_graphs
from wbdetr.settings.detr import DINOV2
from wbdetr.training.optimiser import Optimiser
from wbdetr.util.structures import ImageBatch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
decoders = pytest.mark.parametrize("settings", [{}, BOX_AWARE | {"optimizer": "muon"}], ids=["detr", "box_aware"])
GPU = torch.device("cuda")


@pytest.fixture
def nccl_alone():
    """A group of one, in which DDP still runs its hooks, its buckets and NCCL's watchdog."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@decoders
def test_the_gpu_gives_the_cpus_loss_and_gradients(settings, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)
    on_cpu = shaken(tiny_model(dropout=0, **settings))
    images, targets = ImageBatch.of([noise(70, 90), noise(50, 101)]), [objects(3), objects(0)]
    results = []
    for model, batch in ((on_cpu, images), (accelerate(copy.deepcopy(on_cpu).cuda()), images.to(GPU))):
        loss = sum(model.loss(model(batch), targets).values())
        results.append([loss, *torch.autograd.grad(loss, model.parameters())])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-2, check_device=False)


@decoders
def test_a_step_waits_for_the_gpu_once(settings):
    model = accelerate(tiny_model(**settings).cuda())
    optimiser = Optimiser(model, tiny_config(**settings), torch.bfloat16)
    images, targets = ImageBatch.of([noise(70, 90), noise(50, 101)]).pin_memory(), [objects(3), objects(1)]
    for mode in ("default", "warn"):  # The first step makes the optimiser's state.
        torch.cuda.set_sync_debug_mode(mode)
        with warnings.catch_warnings(record=True, action="always") as caught:
            with torch.autocast("cuda", torch.bfloat16):
                raw = model(images.to(GPU))
            sum(model.loss(raw, targets).values()).backward()
            optimiser.step(1.0)
    torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1


@decoders
def test_a_run_trains_resumes_and_predicts_in_bf16(settings, shapes):
    common = {"cfg": TINY, "data": shapes, "device": "cuda", "precision": "bf16", "output_dir": "run", "resume": "auto"}
    assert wbdetr(epochs=5, **common, **settings) == wbdetr(epochs=20, **common) == 0
    log = log_of("run")
    assert len(log) == 20 and log[-1]["train_loss"] < log[0]["train_loss"]
    assert wbdetr("predict", shapes / "val2017", weights="run") == wbdetr("--eval", resume="run", device="cpu") == 0


@decoders
def test_replayed_graphs_accumulate_the_plain_gradients_over_several_shapes(settings, nccl_alone, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)
    sizes = [((70, 90), (50, 81)), ((64, 128), (64, 128)), ((90, 70), (66, 75)), ((70, 90), (50, 81))]
    batches = [
        (ImageBatch.of([noise(*size, seed) for size in pair]).to(GPU), [objects(3), objects(seed)])
        for seed, pair in enumerate(sizes)
    ]
    results = []
    for graphs in (False, True):
        model, losses = accelerate(shaken(tiny_model(dropout=0, **settings)).cuda()), []
        recordings = use_cuda_graphs(model) if graphs else None
        parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
        for _ in range(2):
            model.zero_grad()
            for number, (images, targets) in enumerate(batches, 1):
                with parallel.no_sync() if number < len(batches) else nullcontext():
                    losses.append(sum(model.loss(parallel(images), targets).values()))
                    losses[-1].backward()
        results.append([*losses, *(parameter.grad for parameter in model.parameters())])
    assert len(recordings.kept) == 2 and recordings.passes == 8
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-2)


def test_graphs_of_many_shapes_hold_little_more_memory_than_the_largest_alone():
    model = accelerate(build_model(Config(), 91).cuda())
    recordings = use_cuda_graphs(model)

    def held_after(sizes):
        for size in sizes:
            with torch.autocast("cuda", torch.bfloat16):
                raw = model(ImageBatch.of([noise(*size)] * 4).to(GPU))
            raw.layers.logits.sum().backward()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    largest = held_after([(800, 1333)])
    many = held_after([(height, width) for height in (500, 600, 700, 800) for width in (600, 800, 1000, 1200, 1333)])
    assert len(recordings.kept) == 20 and many < 1.5 * largest
    assert held_after([(1333, 900)]) < 1.5 * largest and len(recordings.kept) == 1


def test_replays_draw_new_dropout_masks():
    model, images = accelerate(tiny_model(dropout=0.5).cuda()), ImageBatch.of([noise(70, 90)]).to(GPU)
    use_cuda_graphs(model)
    first, second = (model(images).layers.logits for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    "settings",
    [
        {"cuda_graphs": True},
        BOX_AWARE | {"element": "point"},
        RETINANET,
        WHEATLO | {"classes": "dañado", "optimizer": "sgd"},
    ],
    ids=["graphs", "points", "retinanet", "wheatlo"],
)
def test_other_models_train_and_predict(settings, shapes):
    common = {"data": shapes, "device": "cuda", "precision": "bf16", "output_dir": "run", "num_workers": 1}
    assert wbdetr(cfg=TINY, epochs=12, eval_every=6, augment="none", clip_max_norm=10, **common, **settings) == 0
    assert log_of("run")[-1]["train_loss"] < log_of("run")[0]["train_loss"]
    assert wbdetr("predict", shapes / "val2017", weights="run") == 0


@pytest.mark.parametrize("graphs", [False, True], ids=["plain", "graphs"])
@pytest.mark.parametrize(
    "settings", [{"vit_lr": 0}, {"vit_views": 2}, {"vit_lr": 1e-4, "crop": 96}], ids=["frozen", "cached", "tuned"]
)
def test_accurate_learns_shapes(settings, graphs):
    downloaded(DINOV2)
    assert wbdetr("shapes", train=24, val=10, output_dir="shapes") == 0
    common = {"data": "shapes", "device": "cuda", "image_size": 160, "num_workers": 1, "eval_every": 99}
    assert wbdetr(cfg="accurate", epochs=25, cuda_graphs=graphs, output_dir="run", **common, **settings) == 0
    assert log_of("run")[-1]["test_coco_eval_bbox"][1] > 0.6
    assert wbdetr("predict", "shapes/val2017", weights="run") == 0


def test_the_projects_train(tiny_sam, rings, cards):
    common = {"device": "cuda", "epochs": 2, "num_workers": 1}
    for targets in ("both", "decoder"):
        assert wbdetr("segment", "train", data=rings, base=tiny_sam, targets=targets, output_dir=targets, **common) == 0
    assert wbdetr("segment", "eval", "both", "decoder", data=rings) == 0
    assert wbdetr("cards", "train", data=cards, output_dir="reader", **common) == 0
    assert all(log_of(run)[-1]["train_grad_norm"] > 0 for run in ("both", "decoder", "reader"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("graphs", [False, True])
def test_two_gpus_that_accumulate_train_as_one_does(shapes, graphs):
    common = {"cfg": TINY, "data": shapes, "device": "cuda", "batch_size": 1, "dropout": 0, "lr": 1e-6}
    assert "2 x cuda" in finish(start(through=launcher(2), cuda_graphs=graphs, output_dir="two", **common))
    assert wbdetr(output_dir="one", **common) == 0
    for name in ("train_loss", "train_grad_norm"):
        assert log_of("two")[-1][name] == pytest.approx(log_of("one")[-1][name], rel=0.02)
