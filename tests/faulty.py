"""main.py with a fault planted: FAULT=name:step. The process, its signals and its limits are real."""

import os
import resource
import runpy
import signal
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parents[1] / "main.py"))

import torch  # noqa: E402

from wbdetr.commands.dispatch import main  # noqa: E402
from wbdetr.models.wbdetr import WBDETR  # noqa: E402

FAULT, _, STEP = os.environ["FAULT"].partition(":")
IS_LAST = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
begin_step, loss, decode = WBDETR.begin_step, WBDETR.loss, WBDETR.decode


def faulty_begin_step(model, step, progress):
    begin_step(model, step, progress)
    model.step = step
    if not IS_LAST or str(step) != STEP:
        return
    if FAULT.startswith("SIG"):
        os.killpg(0, getattr(signal, FAULT))  # The whole group, loader workers too, as a terminal or launcher does.
    elif FAULT == "preempt":
        os.kill(os.getppid(), signal.SIGTERM)  # The launcher, which passes it on.
    elif FAULT == "crash":
        raise RuntimeError("the planted fault")
    elif FAULT == "memory":
        torch.empty(2**60, dtype=torch.uint8)
    elif FAULT == "full_disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def faulty_loss(model, *arguments):
    losses = loss(model, *arguments)
    if model.training and IS_LAST:
        if FAULT == "infinite_loss" and model.step == int(STEP):
            losses["loss_ce"] = losses["loss_ce"] + torch.inf  # Its gradient is still finite.
        if FAULT == "nan_gradients" and model.step >= int(STEP):
            losses["loss_ce"].register_hook(lambda gradient: gradient * torch.nan)
    return losses


def faulty_decode(model, *arguments):
    if FAULT == "stop_evaluating":
        os.killpg(0, signal.SIGTERM)
    return decode(model, *arguments)


if __name__ == "__main__":
    WBDETR.begin_step, WBDETR.loss, WBDETR.decode = faulty_begin_step, faulty_loss, faulty_decode
    raise SystemExit(main())
