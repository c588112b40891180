"""Each device's default generator. A state is 16 bytes: the seed, then the offset."""

from collections.abc import Iterable

import torch

from torch_npu import _C
from torch_npu.npu._devices import Device, _get_device_index, device_count
from torch_npu.npu._state import _lazy_init


def _generator(device: Device = None) -> torch.Generator:
    """Does not initialise the device, so that a fork may follow seeding."""
    if device is None or (not isinstance(device, int) and str(device) == "npu"):
        return _C._default_generator(_C._npu_getDevice())
    return _C._default_generator(_get_device_index(device))


def _generator_to_read(device: Device = None) -> torch.Generator:
    _lazy_init()
    return _generator(device)


def _seedable_devices() -> range:
    """Data loaders seed their forked workers, where a GPU's generators are out of reach."""
    return range(0 if _C._npu_isInBadFork() and _C._engine_name() == "cuda" else device_count())


def _all_generators() -> tuple[torch.Generator, ...]:
    return tuple(map(_generator, range(device_count())))


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    return _generator_to_read(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(device) for device in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    _generator(device).set_state(new_state.contiguous())


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    if _seedable_devices():
        _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for device in _seedable_devices():
        _generator(device).manual_seed(int(seed))


def seed() -> None:
    if _seedable_devices():
        _generator().seed()


def seed_all() -> None:
    """Gives all devices one random seed."""
    manual_seed_all(torch.Generator().seed())


def initial_seed() -> int:
    return _generator_to_read().initial_seed()


def _get_rng_state_offset(device: Device = "npu") -> int:
    return _generator_to_read(device).get_offset()


def _set_rng_state_offset(offset: int, device: Device = "npu") -> None:
    _generator(device).set_offset(offset)
