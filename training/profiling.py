"""`--profile`: where a step's time goes."""

from pathlib import Path
from typing import Self

import torch
from torch.profiler import profile, schedule

from ..util.console import say

PHASES = ("data", "forward", "matching", "loss", "backward", "optimiser")
PROFILED_STEPS = 4


class StepProfiler:
    """Lets the first step warm up, records the next few, then reports. Training goes on."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._trace, self._on_gpu = folder / "trace.json", device.type == "cuda"
        plan = schedule(wait=0, warmup=1, active=PROFILED_STEPS, repeat=1)
        self._profile = profile(schedule=plan, on_trace_ready=self._report, acc_events=True)

    def __enter__(self) -> Self:
        self._profile.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._profile.stop()
        if not self._trace.exists():
            say("The run was too short to profile: that takes at least two steps.")

    def step(self) -> None:
        self._profile.step()

    def _report(self, recorded: profile) -> None:
        events = [event for event in recorded.events() if event.name in PHASES and event.device_type.name == "CPU"]
        steps = sum(event.name == "optimiser" for event in events)
        if not steps:
            return
        host = {phase: sum(event.cpu_time_total for event in events if event.name == phase) for phase in PHASES}
        host["loss"] -= host["matching"]  # Matching runs inside the loss.
        say(f"A step's time, as the mean of {steps}:")
        for phase, microseconds in host.items():
            say(f"  {phase:<10}{microseconds / steps / 1000:9.1f} ms {microseconds / sum(host.values()):5.0%}")
        if self._on_gpu:
            say("These are the host's times. It waits for the GPU in matching; the trace shows the GPU's own.")
        recorded.export_chrome_trace(str(self._trace))
        say(f"Trace: {self._trace}")
