"""How the processes of a run find each other, and the cures for the usual reasons that they cannot."""

import ipaddress
import json
import os
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import urlparse

import torch
import torch.distributed as dist

from .errors import UserError
from .launch import Placement

TIMEOUT = timedelta(minutes=10)
SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address.


class Member(NamedTuple):
    """What each process tells the others before they connect."""

    node: str
    master: str  # The first process's address as this one resolves it; empty if they meet in a file.
    gpu: str  # Its UUID; empty on a CPU.


def meet(place: Placement, url: str, device: torch.device) -> dist.Store:
    """Waits for every process at `url`, and returns the store that they share."""
    where = place.url if url == "env://" else url
    if not where:
        raise UserError("The processes have nowhere to meet. Set MASTER_ADDR and MASTER_PORT, or give --dist_url.")
    host = urlparse(where).hostname if where.startswith("tcp:") else None
    master = address_of(host) if host else ""
    if host and not master:
        raise UserError(f"This node cannot resolve {host}. Set MASTER_ADDR to the first node's address.")
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    try:
        store = next(dist.rendezvous(where if place.by_srun else url, place.rank, place.size, timeout=TIMEOUT))[0]
        store = dist.PrefixStore(f"wbdetr{place.attempt}", store)
        store.set(f"member{place.rank}", json.dumps(Member(socket.gethostname(), master, gpu)))
        members = [Member(*json.loads(store.get(f"member{rank}"))) for rank in range(place.size)]
    except (dist.DistError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"Process {place.rank} of {place.size} could not meet the others at {where} ({master or 'no address'}): "
            f"{cause}\nSet MASTER_ADDR to an address of the first node that all nodes reach, and MASTER_PORT to a "
            "port that is free there."
        ) from None
    refuse_shared_gpus(members)
    if not os.environ.get("GLOO_SOCKET_IFNAME") and (interface := gloo_interface(members)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    return store


def refuse_shared_gpus(members: list[Member]) -> None:
    gpus = [(member.node, member.gpu) for member in members if member.gpu]
    if len(set(gpus)) < len(gpus):
        raise UserError(
            f"{len(gpus)} processes share {len(set(gpus))} GPUs, and each needs its own. Start one process for each "
            "GPU (under SLURM, make --ntasks-per-node equal --gpus-per-node), and leave --device at auto."
        )


def gloo_interface(members: list[Member]) -> str:
    """The interface that gloo must be told to use. Empty where its own choice works.

    gloo listens on the address of this node's name, and Debian and Ubuntu give that name a loopback address, which no
    other node reaches. The interface that leads to the first process does better.
    """
    name, masters = socket.gethostname(), [member.master for member in members]
    all_met_on_loopback = all(masters) and not any(map(_is_shared, masters))
    if all_met_on_loopback or _is_shared(address_of(name)):
        return ""
    # The first node may know itself only by loopback, so the others' address for it counts too.
    for master in filter(_is_shared, masters):
        if interface := interface_towards(master):
            return interface
    if all(member.node == name for member in members):
        return ""
    raise UserError(
        f"This node's name, {name}, does not resolve to an address that other nodes reach. Set GLOO_SOCKET_IFNAME to "
        "the interface that joins the nodes, such as eth0 (`ip -brief address` lists them)."
    )


def address_of(host: str) -> str:
    """IPv4 if it has one. Empty if the name does not resolve."""
    try:
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0] != socket.AF_INET)[4][0])
    except OSError:
        return ""


def interface_towards(address: str) -> str:
    """The interface by which this node reaches an IPv4 address. Empty if that cannot be told."""
    if sys.platform != "linux":
        return ""
    import fcntl

    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # This only looks up the route: nothing is sent.
        own = socket.inet_aton(probe.getsockname()[0])
        for _, interface in socket.if_nameindex():
            with suppress(OSError):  # An interface without an address.
                if fcntl.ioctl(probe, SIOCGIFADDR, interface.encode().ljust(40, b"\0"))[20:24] == own:
                    return interface
    return ""


def _is_shared(address: str) -> bool:
    """Whether it can mean the same machine to two nodes."""
    return bool(address) and not ipaddress.ip_address(address).is_loopback
