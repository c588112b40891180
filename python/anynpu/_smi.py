"""The ``npu-smi`` command: the few queries that build scripts and test suites parse."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from anynpu import _cann

_Fields = dict[str, object]


@dataclass(frozen=True)
class _Machine:
    chip: str
    engine: str
    memory_mib: list[int]  # For each device.

    @property
    def notice(self) -> str:
        return f"anynpu, on its {self.engine} engine. There is no Ascend hardware."


def _machine(board: int | None) -> _Machine:
    # Like the real tool, this lists every device, whichever ones a process is allowed to see.
    os.environ.pop("ASCEND_RT_VISIBLE_DEVICES", None)
    # Unless ANYNPU_DEVICES fixes their number, there are as many as a launcher starts ranks.
    # Clients ask any one of those boards for the driver's version.
    if board is not None and board > 0:
        os.environ["LOCAL_WORLD_SIZE"] = str(board + 1)
    # PyTorch would wrap the error for a bad setting in one of its own.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    from torch_npu import _C

    memory = [_C._capacity(device) >> 20 for device in range(_C._npu_getDeviceCount())]
    return _Machine(_C._chip().name, _C._engine_name(), memory)


def _chip_fields(chip: str) -> _Fields:
    """Clients rebuild the SoC name as `<Chip Name>_<NPU Name>` or `<Chip Type><Chip Name>`."""
    family, _, model = chip.partition("_")
    if model:
        return {"NPU Name": model, "Chip Name": family}
    return {"Chip Type": "Ascend", "Chip Name": chip.removeprefix("Ascend")}


def _records(machine: _Machine, records: Sequence[_Fields]) -> str:
    notice: _Fields = {"Emulated by": machine.notice}
    return "\n\n".join(
        "\n".join(f"\t{name:<31}: {value}" for name, value in record.items())
        for record in (*records, notice)
    )


def _table(machine: _Machine, devices: Sequence[int]) -> str:
    def row(*cells: object) -> str:
        return "| {:<26}| {:<14}| {:<40}|".format(*cells)

    width = len(row("", "", "")) - 2
    thin, thick = (f"+{stroke * width}+" for stroke in "-=")
    version = _cann.driver_version()
    name = machine.chip.partition("_")[0] if "_" in machine.chip else machine.chip[len("Ascend") :]
    lines = [
        thin,
        f"|{f' npu-smi {version:<33}Version: {version}':<{width}}|",
        f"|{f' Emulated by {machine.notice}':<{width}}|",
        thin,
        row("NPU   Name", "Health", "Power(W)    Temp(C)"),
        row("Chip", "Bus-Id", "AICore(%)   HBM-Usage(MB)"),
        thick,
    ]
    for device in devices:
        lines += [
            row(f"{device:<6}{name}", "OK", "NA          NA"),
            row(0, "NA", f"NA          NA / {machine.memory_mib[device]}"),
            thick,
        ]
    return "\n".join(lines)


def _report(machine: _Machine, options: argparse.Namespace) -> str:
    devices = list(range(len(machine.memory_mib)))
    if options.id is not None:
        if options.id not in devices:
            raise ValueError(f"-i must be below the device count {len(devices)}, got {options.id}")
        devices = [options.id]
    if options.list:
        cards: list[_Fields] = [{"NPU ID": device, "Chip Count": 1} for device in devices]
        return _records(machine, [{"Total Count": len(devices)}, *cards])
    if options.type == "board":
        board = _chip_fields(machine.chip) | {"Software Version": _cann.driver_version()}
        return _records(machine, [{"NPU ID": device, "Chip ID": 0, **board} for device in devices])
    return _table(machine, devices)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="npu-smi", description="Describe the NPUs that anynpu emulates."
    )
    parser.add_argument("command", choices=["info"])
    query = parser.add_mutually_exclusive_group()
    query.add_argument("-l", dest="list", action="store_true", help="list the devices")
    query.add_argument("-t", dest="type", choices=["board"], help="what to show about a device")
    parser.add_argument("-i", dest="id", type=int, help="one device")
    parser.add_argument("-c", dest="chip", type=int, choices=[0], help="the device's only chip")
    options = parser.parse_args(argv)
    try:
        print(_report(_machine(options.id if options.type else None), options))
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"npu-smi: {error}", file=sys.stderr)
        return 1
    return 0
