"""SLURM is played by the variables that it sets. Real processes meet on loopback only."""

import os
import socket
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from helpers import ONE_THREAD, ROOT, TINY, finish, flags, free_port, log_of, saved, wbdetr

from wbdetr.datasets.loading.loaders import auto_workers
from wbdetr.util import device, launch, rendezvous
from wbdetr.util.errors import UserError
from wbdetr.util.rendezvous import Member

BATCH_SCRIPT = {"SLURM_JOB_ID": 7001, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NNODES": 2}
STEP = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_NODELIST": "gpu[03-04]"}
TASK = BATCH_SCRIPT | STEP | {"SLURM_PROCID": 6, "SLURM_LOCALID": 2}
TORCHRUN = {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 4}
CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def launched_with(monkeypatch):
    def set_variables(variables):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
        return launch.placement()

    return set_variables


def srun(port, requeues, fault="", **settings):
    """Two tasks, each on a node of its own."""
    step = STEP | {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_RESTART_COUNT": requeues}
    command = [sys.executable, ROOT / ("tests/faulty.py" if fault else "main.py"), *flags(**settings)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    tasks = [BATCH_SCRIPT | step | {"SLURM_PROCID": task, "MASTER_PORT": port, "FAULT": fault} for task in (0, 1)]
    return [
        subprocess.Popen(command, env=ONE_THREAD | {name: str(value) for name, value in task.items()}, **options)
        for task in tasks
    ]


def test_sruns_tasks_are_one_run_that_stops_and_is_requeued(shapes):
    port, common = free_port(), {"cfg": TINY, "data": shapes, "output_dir": "run", "resume": "auto"}
    first, second = (finish(task, 130) for task in srun(port, 0, fault="SIGTERM:1", **common))
    assert "2 x cpu" in first and "Stopped and saved" in first and "Model:" not in second
    assert 0 < saved("run")["training"]["state"]["step"] < 6
    assert "Resuming" in "".join(map(finish, srun(port, 1, **common)))
    assert saved("run")["training"]["state"]["step"] == 6 and len(log_of("run")) == 2


@pytest.mark.parametrize(
    "variables",
    [
        BATCH_SCRIPT,
        BATCH_SCRIPT | {"WORLD_SIZE": 8, "MASTER_ADDR": "gpu03"},
        BATCH_SCRIPT | STEP | {"SLURM_STEP_ID": 4294967290},
        BATCH_SCRIPT | STEP | {"SLURM_PTY_PORT": 40000},
        BATCH_SCRIPT | STEP | {"SLURM_STEP_NUM_TASKS": 1},
    ],
    ids=["sbatch", "sbatch with exports", "salloc", "srun --pty bash", "srun -n 1"],
)
def test_plain_python_in_an_allocation_is_alone(launched_with, variables):
    assert launched_with(variables) == launch.Placement()


def test_a_task_knows_its_place_and_where_to_meet(launched_with):
    place = launched_with(TASK)
    assert (place.rank, place.size, place.local_size) == (6, 8, 4) and place.url.startswith("tcp://gpu03:")
    assert launched_with(TASK | {"SLURM_PROCID": 0}).url == place.url
    others = [TASK | {"SLURM_JOB_ID": 7002}, TASK | {"SLURM_STEP_ID": 1}]
    assert len({place.url, *(launched_with(other).url for other in others)}) == 3
    assert launched_with(TASK | {"SLURM_RESTART_COUNT": 1}).attempt != place.attempt
    assert launched_with(TASK | {"SLURM_STEP_NUM_NODES": 1}).url.startswith("tcp://127.0.0.1:")
    assert launched_with(TASK | {"MASTER_ADDR": "::1", "MASTER_PORT": 99}).url == "tcp://[::1]:99"
    assert launched_with(TASK | TORCHRUN).rank == 3


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("n[007-009,011],m1", "n007"), ("r[1,3]n[08-09]-ib", "r1n08-ib"), ("a,n[1-2]", "a")],
)
def test_the_first_host(nodes, first):
    assert launch.first_host(nodes) == first


@pytest.mark.parametrize(("variables", "visible", "index"), [(TASK, 4, 2), (TASK, 1, 0), (TORCHRUN, 4, 3), ({}, 4, 0)])
def test_each_process_takes_its_own_gpu(launched_with, monkeypatch, variables, visible, index):
    launched_with(variables)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert device.pick_device("auto") == torch.device("cuda", index)


def test_processes_on_one_gpu_are_refused():
    rendezvous.refuse_shared_gpus([Member("a", "", "gpu1"), Member("a", "", "gpu2"), *[Member("a", "", "")] * 2])
    with pytest.raises(UserError, match="--ntasks-per-node"):
        rendezvous.refuse_shared_gpus([Member("a", "", "gpu1")] * 2)


@pytest.mark.parametrize(
    ("variables", "affinity", "quota", "workers"),
    [
        ({}, 128, "max 100000", 8),
        ({}, 4, "max 100000", 3),
        ({}, 1, "max 100000", 1),
        ({}, 128, "300000 100000", 2),
        (TORCHRUN, 16, "max 100000", 3),
        (TASK | {"SLURM_CPUS_PER_TASK": 6}, 128, "max 100000", 5),
        (TASK | {"SLURM_CPUS_PER_TASK": 6, "SLURM_CPUS_ON_NODE": 24}, 6, "max 100000", 5),
        (TASK | {"SLURM_CPUS_ON_NODE": 16}, 16, "max 100000", 3),
        (TASK | TORCHRUN | {"SLURM_CPUS_PER_TASK": 20}, 128, "max 100000", 4),
        (BATCH_SCRIPT | TORCHRUN | {"SLURM_CPUS_PER_TASK": 6, "SLURM_CPUS_ON_NODE": 24}, 128, "max 100000", 5),
    ],
)
def test_workers_follow_the_allocation(launched_with, monkeypatch, tmp_path, variables, affinity, quota, workers):
    launched_with(variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    monkeypatch.setattr(launch, "CPU_QUOTA", tmp_path / "cpu.max")
    launch.CPU_QUOTA.write_text(quota)
    assert (auto_workers(GPU), auto_workers(CPU)) == (workers, 0)


def test_a_node_whose_name_is_loopback_uses_the_interface_that_leads_to_the_first(monkeypatch):
    assert rendezvous.interface_towards("127.0.0.1") == ("lo" if sys.platform == "linux" else "")
    addresses, routes = {"first": "127.0.1.1"}, {"192.0.2.1": "ib0"}
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    monkeypatch.setattr(rendezvous, "address_of", addresses.get)
    monkeypatch.setattr(rendezvous, "interface_towards", lambda address: routes.get(address, ""))
    nodes = [Member("first", "127.0.1.1", ""), Member("second", "192.0.2.1", "")]
    assert rendezvous.gloo_interface(nodes) == "ib0"
    assert rendezvous.gloo_interface([nodes[0], Member("container", "127.0.0.1", "")]) == ""
    assert rendezvous.gloo_interface([Member("first", "", "")] * 2) == ""
    with pytest.raises(UserError, match="GLOO_SOCKET_IFNAME"):
        rendezvous.gloo_interface([Member("first", "", ""), Member("second", "", "")])
    addresses["first"] = "192.0.2.1"
    assert rendezvous.gloo_interface(nodes) == ""


def test_failing_to_meet_names_the_cure(launched_with, monkeypatch, shapes, capsys):
    monkeypatch.setattr(rendezvous, "TIMEOUT", timedelta(seconds=1))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        launched_with(TASK | {"SLURM_PROCID": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": taken.getsockname()[1]})
        assert wbdetr(cfg=TINY, data=shapes) == 2 and "MASTER_PORT to a port that is free" in capsys.readouterr().err
    launched_with(TORCHRUN)
    assert wbdetr(cfg=TINY, data=shapes) == 2 and "--dist_url" in capsys.readouterr().err
    launched_with(TASK)
    monkeypatch.setattr(rendezvous, "address_of", lambda host: "")
    assert wbdetr(cfg=TINY, data=shapes) == 2 and "cannot resolve gpu03" in capsys.readouterr().err


@pytest.mark.parametrize(("exit_code", "last_call"), [(130, "scontrol requeue 7"), (0, "saved")])
def test_the_job_script_saves_before_it_requeues(tmp_path, exit_code, last_call):
    stubs = {
        "srun": f"trap 'echo saved; exit {exit_code}' TERM; echo $$ > pid; sleep 0.2; kill -USR1 $PPID\n"
        "for _ in $(seq 300); do sleep 0.1; done",
        "scancel": "kill -TERM $(cat pid)",
        "scontrol": 'echo scontrol "$@"',
    }
    for name, script in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8"}
    calls = subprocess.check_output(["bash", ROOT / "docs/slurm.sh"], env=variables, text=True).splitlines()
    assert (calls[0], calls[-1]) == ("saved", last_call)
