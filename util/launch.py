"""What the launcher, torchrun or SLURM's srun, says of this process: its rank, its GPU and its CPUs."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers the batch script and salloc's shell from here.
SLURM_PORTS = range(20000, 32000)  # Below those that Linux hands to outgoing connections.
PORTS_FOR_A_JOB = 16
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # A container's, as "quota period" or "max period".


@dataclass(frozen=True)
class Placement:
    """A process's place in its run. The defaults are those of a process that is alone."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # Among the processes on this node.
    local_size: int = 1
    url: str = ""  # Where the first process listens.
    attempt: str = ""  # Tells a restart or a requeue from the launches before it.
    by_srun: bool = False

    def gpu(self, visible: int) -> int:
        """Its index among the GPUs that this process sees. srun may show a task the node's GPUs, or only its own."""
        return self.local_rank % max(1, visible) if self.by_srun else self.local_rank


def placement() -> Placement:
    """torchrun's word comes first, because it may itself be a task of srun."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Placement(
            rank=_number("RANK"),
            size=_number("WORLD_SIZE"),
            local_rank=_number("LOCAL_RANK"),
            local_size=_number("LOCAL_WORLD_SIZE") or 1,
            url=_url("", 0),
            attempt=str(_number("TORCHELASTIC_RESTART_COUNT")),
        )
    tasks, nodes = _srun_tasks_and_nodes()
    if tasks <= 1:
        return Placement(local_rank=_number("LOCAL_RANK"))
    job, step = _number("SLURM_JOB_ID"), _number("SLURM_STEP_ID", "SLURM_STEPID")
    host = "127.0.0.1" if nodes == 1 else first_host(_text("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"))
    return Placement(
        rank=_number("SLURM_PROCID"),
        size=tasks,
        local_rank=_number("SLURM_LOCALID"),
        local_size=math.ceil(tasks / nodes),
        # Jobs and steps that share a node get different ports.
        url=_url(host, SLURM_PORTS[(job * PORTS_FOR_A_JOB + step) % len(SLURM_PORTS)]),
        attempt=f"{job}.{step}.{_number('SLURM_RESTART_COUNT')}",
        by_srun=True,
    )


def first_host(node_list: str) -> str:
    """`gpu[03-05,09],big1` gives `gpu03`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def own_cpus() -> int:
    """This process's share of the CPUs that the job may use, which can be far fewer than the machine has."""
    place = placement()
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # srun binds each task to its own CPUs. torchrun's processes share those of their parent.
    sharing = 1 if place.by_srun else place.local_size
    limits = [usable / sharing]
    for_task, for_node = _number("SLURM_CPUS_PER_TASK"), _number("SLURM_CPUS_ON_NODE")
    if for_task and (_srun_tasks_and_nodes()[0] or not for_node):
        limits.append(for_task / sharing)
    else:
        limits.append((for_node or os.cpu_count() or 1) / place.local_size)
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA.read_text().split())
        limits.append(quota / period / place.local_size)
    return max(1, int(min(limits)))


def _srun_tasks_and_nodes() -> tuple[int, int]:
    """Zeros unless srun started this program.

    A batch script and an interactive shell also see SLURM_PROCID and SLURM_NTASKS, but have no other tasks to wait for.
    """
    step = _text("SLURM_STEP_ID", "SLURM_STEPID")
    in_step = 0 <= int(step) < FIRST_SPECIAL_STEP if step else "SLURM_STEP_NUM_TASKS" in os.environ
    if not in_step or "SLURM_PTY_PORT" in os.environ:
        return 0, 0
    return _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or 1


def _url(host: str, port: int) -> str:
    """MASTER_ADDR and MASTER_PORT outrank what is given. Empty if either part is unknown."""
    host, port = _text("MASTER_ADDR") or host, _number("MASTER_PORT") or port
    if ":" in host:
        host = f"[{host.strip('[]')}]"  # IPv6
    return f"tcp://{host}:{port}" if host and port else ""


def _text(*names: str) -> str:
    """The first of these environment variables that is set."""
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _number(*names: str) -> int:
    return int(_text(*names) or 0)
