"""Uploads a batch while the device works on the one before."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from torch_npu import npu


class Prefetcher:
    def __init__(
        self, loader: Iterable[Sequence[Tensor]], stream: npu.Stream | None = None
    ) -> None:
        self.loader = iter(loader)
        self.stream = npu.Stream() if stream is None else stream
        self.preload()

    def preload(self) -> None:
        self._batch: tuple[Tensor, Tensor] | None = None
        if (batch := next(self.loader, None)) is None:
            return
        if any(part.device.type == "npu" for part in batch):
            self.stream.wait_stream(npu.current_stream())
        with npu.stream(self.stream):
            inputs, targets = (part.to(self.stream.device, non_blocking=True) for part in batch)
        self._batch = inputs, targets

    def next(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The inputs and the targets, ready for the current stream. At the end, both are None."""
        if (batch := self._batch) is None:
            return None, None
        current = npu.current_stream(self.stream.device)
        current.wait_stream(self.stream)
        for part in batch:
            part.record_stream(current)
        self.preload()
        return batch
