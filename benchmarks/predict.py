"""Latency for one image on one thread: `quick` beside YOLO26n in three runtimes, then `accurate`.

All weights are random, with 13 classes, and ours have 80 queries. Both sides' ONNX files have a fixed size, and run in
this environment's onnxruntime and OpenVINO. The two sides take turns, and each figure is a median of CPU times.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from harness import print_table

import wbdetr
from wbdetr.inference.export import runtimes
from wbdetr.inference.export.description import OUTPUTS
from wbdetr.inference.export.graph import blotches
from wbdetr.settings.resolve import read_settings
from wbdetr.util.checkpoint import Checkpoint, save_checkpoint
from wbdetr.util.device import CPU_HAS_BF16
from wbdetr.util.structures import Category, Size

SIZES = ((192, 256), (480, 640), (320, 320), (576, 1024))  # The code was tuned on the first two only.
CLASSES, QUERIES, BOXES = 13, 80, 10
WARM_UP_CALLS, TURNS, CALLS_IN_A_TURN = 6, 5, 5
API, TORCH, ONNXRUNTIME = "Python API, array to boxes", "The same with `runtime='torch'`", "onnxruntime, fp32"
OPENVINO = f"OpenVINO, {'bf16' if CPU_HAS_BF16 else 'fp32'}"
TARGETS = {API: "3×", TORCH: "", ONNXRUNTIME: "2×", OPENVINO: "2×"}

Timer = Callable[[int], list[float]]  # The seconds that each of so many calls takes.


def timer(work: Callable[[], object]) -> Timer:
    def seconds() -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    return lambda calls: [seconds() for _ in range(calls)]


def milliseconds(*timers: Timer, turns: int = TURNS) -> list[float]:
    for each in timers:
        each(WARM_UP_CALLS)
    rounds = [[each(1 + CALLS_IN_A_TURN)[1:] for each in timers] for _ in range(turns)]  # The first fills the cache.
    return [1000 * statistics.median(np.ravel(calls)) for calls in zip(*rounds, strict=True)]


def write_weights(preset: str, path: Path) -> Path:
    config = wbdetr.Config(**read_settings(preset) | {"num_queries": QUERIES, "anchor_size": 32})
    classes = [Category(number, f"class {number}") for number in range(CLASSES)]
    save_checkpoint(Checkpoint(wbdetr.build_model(config, CLASSES).state_dict(), config.stored(), classes), path)
    return path


def our_timers(weights: Path, image: np.ndarray) -> dict[str, Timer]:
    settings = {"image_size": min(image.shape[:2]), "max_size": max(image.shape[:2]), "device": "cpu"}
    usual, plain = wbdetr.load(weights, **settings), wbdetr.load(weights, runtime="torch", **settings)
    threshold = usual.predict(image, threshold=0).scores[BOXES - 1].item()
    contents = usual.export(weights.with_suffix(".onnx"), image.shape[:2], overwrite=True).read_bytes()
    in_onnxruntime = runtimes.onnxruntime_session(contents)
    in_openvino = runtimes.openvino_session(contents, OUTPUTS[:3], torch.bfloat16 if CPU_HAS_BF16 else torch.float32)
    return {
        API: timer(lambda: usual.predict(image, threshold)),
        TORCH: timer(lambda: plain.predict(image, threshold)),
        ONNXRUNTIME: timer(lambda: in_onnxruntime(image[None])),
        OPENVINO: timer(lambda: in_openvino(image[None])),
    }


class Peer:
    def __init__(self, python: str, folder: Path) -> None:
        script, sizes = Path(__file__).with_name("predict_peer.py"), [f"{height}x{width}" for height, width in SIZES]
        command, self.folder = [python, script, folder, str(CLASSES), *sizes], folder
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if not (version := self.process.stdout.readline().strip()):
            raise SystemExit(f"{python} could not run the peer. It needs ultralytics, onnx and onnxslim.")
        self.version = version

    def timers(self, image: np.ndarray) -> dict[str, Timer]:
        height, width, _ = image.shape
        np.save(self.folder / f"image_{height}x{width}.npy", image)
        contents = (self.folder / f"peer_{height}x{width}.onnx").read_bytes()
        planes = np.ascontiguousarray(image.transpose(2, 0, 1)[None], dtype=np.float32) / 255
        in_onnxruntime, core = runtimes.onnxruntime_session(contents), runtimes.import_openvino().Core()
        options = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}  # It takes bf16 where there is some.
        request = core.compile_model(core.read_model(contents), "CPU", options).create_infer_request()

        def api(calls: int) -> list[float]:
            print(height, width, calls, file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())

        in_openvino = timer(lambda: request.infer(planes, share_inputs=True))
        return {API: api, ONNXRUNTIME: timer(lambda: in_onnxruntime(planes)), OPENVINO: in_openvino}


def picture(size: Size) -> np.ndarray:
    return np.ascontiguousarray(blotches(1, *size)[0].numpy())


def compare(weights: Path, peer: Peer, sizes: list[Size]) -> None:
    rows = {name: [name, target] for name, target in TARGETS.items()}
    for size in sizes:
        ours, theirs = our_timers(weights, picture(size)), peer.timers(picture(size))
        for names in ((API, TORCH), (ONNXRUNTIME,), (OPENVINO,)):
            their_time, *our_times = milliseconds(theirs[names[0]], *(ours[name] for name in names))
            for name, our_time in zip(names, our_times, strict=True):
                rows[name].append(f"{our_time:.1f} / {their_time:.1f} = {their_time / our_time:.2f}×")
    title = f"Milliseconds: `quick` / YOLO26n (ultralytics {peer.version})"
    print_table([title, "Target", *(f"{height}×{width}" for height, width in sizes)], list(rows.values()))


def report(weights: Path, sizes: list[Size]) -> None:
    rows = {name: [name] for name in (API, ONNXRUNTIME, OPENVINO)}
    for size in sizes:
        ours = our_timers(weights, picture(size))
        for name, row in rows.items():
            row.append(f"{milliseconds(ours[name], turns=1)[0]:.1f}")
    print_table(["Milliseconds: `accurate`", *(f"{height}×{width}" for height, width in sizes)], list(rows.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", required=True, help="the Python of an environment that has ultralytics")
    parser.add_argument("--peer_files", type=Path, help="a folder in which to keep the peer's exports for next time")
    parser.add_argument("--brief", action="store_true", help="`quick` only, at the first two sizes")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        (kept := args.peer_files or Path(scratch)).mkdir(parents=True, exist_ok=True)
        peer, quick = Peer(args.peer_python, kept), write_weights("quick", Path(scratch, "quick.pth"))
        with peer.process:
            compare(quick, peer, SIZES[: 2 if args.brief else None])
        if not args.brief:
            report(write_weights("accurate", Path(scratch, "accurate.pth")), SIZES[:2])
        (seconds,) = timer(lambda: wbdetr.load(quick).export(Path(scratch, "any.onnx")))(1)
        print(f"Loading, exporting and checking `quick` for any size takes {seconds:.1f} s, imports aside.")
