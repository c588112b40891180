from torch import Tensor
from torch.library import register_fake


@register_fake("npu::npu_cross_entropy_loss")
def cross_entropy_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    *_: object,
) -> tuple[Tensor, ...]:
    loss_shape = target.shape if reduction == "none" else (1,)
    return tuple(logits.new_empty(shape) for shape in (loss_shape, logits.shape, (0,), (0,)))


@register_fake("npu::npu_cross_entropy_loss_backward")
def cross_entropy_loss_backward(grad_loss: Tensor, log_prob: Tensor, *_: object) -> Tensor:
    return log_prob.new_empty(log_prob.shape)


@register_fake("npu::npu_top_k_top_p")
def top_k_top_p(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)
