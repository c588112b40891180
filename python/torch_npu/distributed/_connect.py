"""Chooses and connects the library that carries a group's bytes: NCCL if it can, else Gloo."""

import collections
import contextlib
import ipaddress
import json
import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from torch_npu import _C
from torch_npu._warnings import warn_no_effect
from torch_npu.distributed._native import ProcessGroupHCCL

_TEXT_SETTINGS = ("group_name", "hccl_algo", "hccl_retry_enable", "hccl_retry_params")
_NUMBER_SETTINGS = (
    "hccl_buffer_size",
    "hccl_exec_timeout",
    "hccl_op_expansion_mode",
    "hccl_sdma_qos",
    "qos_service_level",
    "qos_traffic_class",
)
_INT32_MAX = 2**31 - 1


class _Place(TypedDict):
    """What each rank tells the others."""

    network: str  # Equal for ranks that reach each other on loopback.
    store_address: str | None  # The store's host as this rank knows it, unless that is loopback.
    gpus: list[str]  # The GPU of each of its npu devices. Empty if it cannot use NCCL.


def connect(
    store: dist.Store, rank: int, size: int, options: ProcessGroupHCCL.Options
) -> tuple[Any, Any]:
    """Gloo and NCCL, each None if it is not needed. Every rank of the group must call this."""
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to {size - 1}, got {rank}")
    _check_config(options.hccl_config)
    timeout = _timeout(options)
    own = _Place(network=_network(), store_address=_store_address(store), gpus=_gpus())

    # A store can outlive a group, as torchrun's does, and still hold the addresses of the last.
    store = dist.PrefixStore(f"hccl/{size}/{store.add(f'joined/{size}/{rank}', 1)}", store)
    store.set(f"place/{rank}", json.dumps(own))
    keys = [f"place/{other}" for other in range(size)]
    try:
        store.wait(keys, options._timeout)
    except RuntimeError as error:
        raise dist.DistBackendError(
            f"hccl: not all {size} ranks joined group {options.group_id} within {options._timeout}"
        ) from error
    places: list[_Place] = [json.loads(value) for value in store.multi_get(keys)]

    if not _each_has_a_gpu([place["gpus"] for place in places]):
        return _gloo(store, rank, places, timeout), None
    nccl: Any = dist.ProcessGroupNCCL.Options()
    nccl._timeout = timeout
    nccl.is_high_priority_stream = options.is_high_priority_stream
    nccl.global_ranks_in_group = options.global_ranks_in_group
    nccl.group_name = options.group_id
    referee = _gloo(dist.PrefixStore("gloo", store), rank, places, timeout) if size > 1 else None
    return referee, dist.ProcessGroupNCCL(store, rank, size, nccl)


def _gloo(store: dist.Store, rank: int, places: list[_Place], timeout: timedelta) -> Any:
    size = len(places)
    library: Any = dist.ProcessGroupGloo
    address = None if os.environ.get("GLOO_SOCKET_IFNAME") else _own_address(places)
    if address is None:
        return library(store, rank, size, timeout)
    gloo = library._Options()
    gloo._timeout = timeout
    gloo._devices = [library.create_device(hostname=address)]
    gloo._threads = 1  # Collectives come one at a time.
    return library(store, rank, size, gloo)


def _check_config(config: dict[str, int | str]) -> None:
    for key, value in config.items():
        if key in _TEXT_SETTINGS and not isinstance(value, str):
            raise RuntimeError(f"Value type of {key} should be string. Got {value!r}")
        if key in _NUMBER_SETTINGS and not isinstance(value, int):
            raise RuntimeError(f"Value type of {key} should be int. Got {value!r}")
        if key not in ("group_name", "hccl_buffer_size", "hccl_exec_timeout"):
            warn_no_effect(f"hccl_config[{key!r}]")
    if int(config.get("hccl_exec_timeout", 0)) > _INT32_MAX:
        raise RuntimeError(f"Value type of hccl_exec_timeout exceeds INT32_MAX({_INT32_MAX}).")


def _timeout(options: ProcessGroupHCCL.Options) -> timedelta:
    """The shortest of the limits that are set."""
    seconds = options.hccl_config.get("hccl_exec_timeout", os.environ.get("HCCL_EXEC_TIMEOUT") or 0)
    try:
        execution = timedelta(seconds=float(seconds))
    except (ValueError, OverflowError):
        raise ValueError(f"HCCL_EXEC_TIMEOUT must be in seconds, got {seconds!r}") from None
    limits = [limit for limit in (options._given_op_timeout, execution) if limit > timedelta(0)]
    return min([options._timeout, *limits])


def _gpus() -> list[str]:
    if _C._engine_name() != "cuda" or not dist.is_nccl_available():
        return []
    _C._npu_init()
    ordinals = map(_C._physical_device, range(_C._npu_getDeviceCount()))
    return [str(torch.cuda.get_device_properties(ordinal).uuid) for ordinal in ordinals]


def _each_has_a_gpu(gpus_of_ranks: list[list[str]]) -> bool:
    """Whether ranks on different npu devices are sure to be on different GPUs.

    This must be decided before the ranks have chosen their devices.
    """
    if len(gpus_of_ranks) == 1:
        return bool(gpus_of_ranks[0])
    sharing = collections.Counter(tuple(sorted(gpus)) for gpus in gpus_of_ranks)
    every_gpu = [gpu for gpus in sharing for gpu in gpus]
    distinct = len(set(every_gpu)) == len(every_gpu)
    return distinct and all(ranks <= len(gpus) for gpus, ranks in sharing.items())


def _network() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _store_address(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return None
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(store.host, None, type=socket.SOCK_STREAM)
        address = ipaddress.ip_address(min(found)[4][0])  # IPv4 if there is one.
        if not address.is_loopback and not address.is_unspecified:
            return str(address)
    return None


def _own_address(places: list[_Place]) -> str | None:
    """Where the other ranks can reach this one. None leaves it to Gloo.

    Gloo goes by the host's name, which many systems resolve to loopback. The interface that leads
    to the store's host is a better guess.
    """
    if chosen := os.environ.get("HCCL_IF_IP"):
        return chosen
    if len({place["network"] for place in places}) == 1:
        return "127.0.0.1"
    for target in filter(None, (place["store_address"] for place in places)):
        family = socket.AF_INET6 if ":" in target else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((target, 1))  # Only looks up the route: nothing is sent.
            return str(probe.getsockname()[0])
    return None
