"""The bookkeeping of `--cuda_graphs`, on a CPU. tests/models/test_cuda.py has the same on real graphs."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from helpers import AFFINITY, BOX_AWARE, ONE_THREAD, noise, objects, shaken, tiny_model
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from wbdetr.models.accelerate import cuda_graphs
from wbdetr.models.predictions import Predictions, RawOutput
from wbdetr.util.structures import ImageBatch, ImagesWithFeatures

SIZES = [((70, 90), (50, 81)), ((64, 128), (64, 128)), ((40, 60), (33, 50)), ((90, 70), (66, 75)), ((64, 64), (60, 9))]


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it runs the same kernels on the same memory again, and none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        assert kernel is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value on the host"
        result = kernel(*args, **(kwargs or {}))
        if not kernel.is_view and torch.Tag.inplace_view not in kernel.tags:
            self.calls.append((kernel, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    def replay(self):
        for kernel, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeRecorder:
    device_type = "cpu"
    on_own_stream = nullcontext

    def record(self, work):
        with Tape() as tape:
            return tape.replay, work()

    def discard(self, recordings):
        recordings.clear()


@pytest.fixture(autouse=True)
def on_tape(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "Recorder", TapeRecorder)


@pytest.fixture
def one_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ONE_THREAD["GLOO_SOCKET_IFNAME"])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def batch_of(sizes, seed=0):
    return ImageBatch.of([noise(*size, seed) for size in sizes])


def doubled(reductions, bucket):
    """Stands in for the mean over processes, and leaves a mark on every gradient that it saw."""
    reductions.append(bucket.index())
    future = torch.futures.Future()
    future.set_result(bucket.buffer().mul_(2))
    return future


@pytest.mark.parametrize("settings", [{}, BOX_AWARE, AFFINITY], ids=["detr", "box_aware", "affinity"])
def test_replays_give_the_plain_steps_under_ddp_and_accumulation(settings, one_process_group, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_RECORDINGS", 2)
    plain, targets = shaken(tiny_model(dropout=0, **settings)), [objects(3), objects(1)]
    graphed, results = copy.deepcopy(plain), []
    recordings = cuda_graphs.use_cuda_graphs(graphed)
    for model in (plain, graphed):
        parallel, reductions, seen = DistributedDataParallel(model, gradient_as_bucket_view=True), [], []
        parallel.register_comm_hook(reductions, doubled)
        for step in (1, 2):
            model.begin_step(step)  # The second redraws the Performer's features.
            for number, sizes in enumerate(SIZES, 1):
                with parallel.no_sync() if number < len(SIZES) else nullcontext():
                    seen.append(sum(model.loss(parallel(batch_of(sizes, step + number)), targets).values()))
                    seen[-1].backward()
            seen += [parameter.grad.clone() for parameter in model.parameters()]
            for parameter in model.parameters():
                parameter.data *= 1.05
            model.zero_grad()
        assert reductions.count(0) == 2
        results.append(seen)
    assert recordings.passes == 10 and len(recordings.kept) == 2
    torch.testing.assert_close(*results, atol=5e-3, rtol=1e-2)


def test_the_largest_shape_is_recorded_first_and_the_number_of_shapes_is_capped(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_RECORDINGS", 2)
    model = tiny_model()
    recordings = cuda_graphs.use_cuda_graphs(model)

    def kept_after(*size):
        model(batch_of([size])).layers.logits.sum().backward()
        return [tuple(each.images.pixels.shape[1:3]) for each in recordings.kept]

    assert kept_after(30, 30) == [(32, 32)]
    assert kept_after(60, 90) == [(64, 96)]
    assert kept_after(30, 30) == kept_after(30, 60) == [(64, 96), (32, 32)] and recordings.passes == 4
    assert kept_after(90, 30) == [(64, 96), (32, 32)] and recordings.passes == 4  # None holds it, so it ran as it is.
    assert not copy.deepcopy(recordings).kept


def test_a_backward_pass_whose_activations_are_gone_is_refused():
    model = tiny_model()
    cuda_graphs.use_cuda_graphs(model)
    first, _ = (model(batch_of([(30, 30)], seed)) for seed in (0, 1))
    with pytest.raises(RuntimeError, match="followed by its one backward pass"):
        first.layers.logits.sum().backward()


def test_cached_tokens_are_inputs_too():
    class ReadsTokens(torch.nn.Linear):
        def forward(self, images):
            found = images.features @ self.weight
            return RawOutput(Predictions(found, 2 * found), None, images.sizes)

    model = ReadsTokens(3, 3, bias=False)
    recordings = cuda_graphs.use_cuda_graphs(model)
    for tokens in torch.randn(2, 1, 2, 2, 3):
        raw = model(ImagesWithFeatures(**vars(batch_of([(28, 28)])), features=tokens))
        torch.testing.assert_close(raw.layers.logits, tokens @ model.weight)
    assert [each.images.pixels.shape[1] for each in recordings.kept] == [28]


def test_a_plugins_extra_output_is_replayed_with_its_gradient():
    class Penalised(torch.nn.Linear):
        def forward(self, images):
            found = images.pixels.float() @ self.weight
            return RawOutput(Predictions(found, 2 * found), None, images.sizes, found.square().mean())

    plain = Penalised(3, 3, bias=False)
    replayed = copy.deepcopy(plain)
    cuda_graphs.use_cuda_graphs(replayed)
    for seed in (0, 1):
        for model in (plain, replayed):
            model(batch_of([(32, 32)], seed)).extra.backward()
    torch.testing.assert_close(replayed.weight.grad, plain.weight.grad)
