"""Stochastic depth (Huang et al., arXiv 1603.09382)."""

from torch import Tensor, nn


class NpuDropPath(nn.Module):
    """In training, drops whole samples of a batch."""

    def __init__(self, drop_prob: float | None = None) -> None:
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.drop_prob):
            return x
        samples = x.new_ones(x.shape[:1] + (1,) * (x.dim() - 1))
        return x * nn.functional.dropout(samples, self.drop_prob)

    @classmethod
    def enable_droppath_ensemble(cls, model: nn.Module) -> None:
        """Ascend then draws masks ahead of their use. Here each call draws its own."""
