"""Kills a training run with SIGKILL at random moments, resumes it each time, and compares it with an unbroken one."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import ROOT

from wbdetr.datasets.shapes import generate_shapes

LONGEST_LIFE = 0.4  # Seconds of training before a kill. Every step is saved, so many kills land in a write.


def launch(data: Path, folder: Path, epochs: int) -> subprocess.Popen[str]:
    settings = {"cfg": ROOT / "tests/tiny.yaml", "data": data, "output_dir": folder, "epochs": epochs, "lr_drop": 20}
    flags = [str(word) for name, value in settings.items() for word in (f"--{name}", value)]
    command = [sys.executable, str(ROOT / "main.py"), *flags, "--resume", "auto", "--save_minutes", "0"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True, **output)


def last_saved(folder: Path) -> int:
    path = folder / "checkpoint.pth"
    return path.stat().st_mtime_ns if path.exists() else 0


def outcome(folder: Path) -> tuple[list[torch.Tensor], list[dict[str, object]]]:
    """The last and best weights, and the log without its times."""
    checkpoints = (torch.load(folder / name, weights_only=True) for name in ("checkpoint.pth", "best.pth"))
    log = [json.loads(line) | {"seconds": 0} for line in (folder / "log.txt").read_text().splitlines()]
    return [tensor for checkpoint in checkpoints for tensor in checkpoint["model"].values()], log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, broken, whole = (Path(scratch, name) for name in ("data", "broken", "whole"))
        generate_shapes(data, train=14, val=4, size=(72, 96))
        epochs, in_a_write = 3 * args.kills, 0
        for _ in range(args.kills):
            before, process = last_saved(broken), launch(data, broken, epochs)
            while last_saved(broken) == before:  # Start-up takes seconds, and a kill there would prove nothing.
                if process.poll() is not None:
                    sys.exit(f"The run ended before all the kills:\n{process.communicate()[0]}")
                time.sleep(0.02)
            time.sleep(random.uniform(0, LONGEST_LIFE))
            process.send_signal(signal.SIGKILL)
            process.communicate()
            in_a_write += any(broken.glob(".*.partial"))
        reached = len((broken / "log.txt").read_text().splitlines())
        for folder in (broken, whole):
            process = launch(data, folder, epochs)
            output = process.communicate()[0]
            if process.returncode:
                sys.exit(output)
        (weights, log), (expected_weights, expected_log) = outcome(broken), outcome(whole)
    if log != expected_log or not all(map(torch.equal, weights, expected_weights)):
        sys.exit("The killed run differs from the unbroken one.")
    print(
        f"{args.kills} kills over {reached} epochs, {in_a_write} leaving a partial file: weights and log are identical."
    )


if __name__ == "__main__":
    main()
