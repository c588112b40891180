"""Dropout with fairseq's signature."""

from torch import nn


class NpuCachedDropout(nn.Dropout):
    def __init__(self, p: float, module_name: str | None = None) -> None:
        super().__init__(p)
        self.module_name = module_name

    @classmethod
    def enable_dropout_ensemble(cls, model: nn.Module) -> None:
        """Ascend then draws masks ahead of their use. Here each call draws its own."""


NpuFairseqDropout = NpuCachedDropout
