"""Label smoothing (Szegedy et al., arXiv 1512.00567)."""

from torch import Tensor, nn


class LabelSmoothingCrossEntropy(nn.Module):
    """The mean loss. Unlike PyTorch's, it spreads `smooth_factor` over the wrong classes only."""

    def __init__(self, num_classes: int = 1000, smooth_factor: float = 0.0) -> None:
        super().__init__()
        if not 0 <= smooth_factor <= 1:
            raise ValueError(f"smooth_factor must be from 0 to 1, got {smooth_factor}")
        self.num_classes, self.smooth_factor = num_classes, smooth_factor

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        if pred.dim() != 2 or pred.size(1) != self.num_classes or target.shape != pred.shape[:1]:
            raise ValueError(
                f"pred must be [n, {self.num_classes}] and target [n], got {list(pred.shape)} and "
                f"{list(target.shape)}"
            )
        surprises = -pred.float().log_softmax(1)
        losses = surprises.gather(1, target.long().unsqueeze(1)).squeeze(1)
        if self.smooth_factor:
            others = (surprises.sum(1) - losses) / max(self.num_classes - 1, 1)
            losses = losses.lerp(others, self.smooth_factor)
        return losses.mean().to(pred.dtype)
