"""The indexer's warm-up against autograd of its loss."""

import itertools

import pytest
import torch

import torch_npu
from operators.quantized import assert_close, on_npu, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule .*-form")

F16 = torch.float16


@pytest.mark.parametrize(
    ("layout", "rows", "keys"),
    [("BSND", [3, 3], [5, 5]), ("TND", [4, 0, 2], [4, 1, 7]), ("TND", [600], [900])],
    ids=["padded", "packed", "in-chunks"],
)
def test_the_loss_and_its_gradients(layout, rows, keys):
    query, key = randn(sum(rows), 4, 12, dtype=F16), randn(sum(keys), 2, 12, dtype=F16)
    shapes = (sum(rows), 4, 8), (sum(keys), 1, 8), (sum(rows), 4)
    indexer = [randn(*shape, dtype=F16) / 2 for shape in shapes]
    exact = [one.double().requires_grad_() for one in indexer]
    seen = torch.block_diag(
        *(torch.ones(r, k).tril(k - r) for r, k in zip(rows, keys, strict=True))
    ).bool()
    scores = torch.einsum("tnd,knd->tnk", query.double(), key.double().repeat_interleave(2, 1))
    scores = (scores * 0.3).masked_fill(~seen[:, None], -torch.inf)
    logits = torch.einsum("tn,tnk->tk", exact[2], (exact[0] @ exact[1][:, 0].T).relu())
    logits, target = logits.masked_fill(~seen, -torch.inf), scores.softmax(2).mean(1)
    loss = (target[seen] * (target[seen].log() - logits.log_softmax(1)[seen])).sum()
    loss.backward()

    def laid_out(tensor):
        return tensor.unflatten(0, (2, -1)) if layout == "BSND" else tensor

    options = {"layout": layout}
    if layout == "TND":
        for name, lengths in {"actual_seq_qlen": rows, "actual_seq_klen": keys}.items():
            options[name] = list(itertools.accumulate(lengths))
    indexer = [laid_out(one) for one in indexer]
    most, total = on_npu(torch_npu.npu_dense_lightning_indexer_softmax_lse, *indexer, **options)
    assert_close(most.flatten(), logits.detach().amax(1), torch.float32)
    assert_close((most + total.log()).flatten(), logits.detach().logsumexp(1), torch.float32)

    statistics = scores.amax(2), (scores - scores.amax(2, keepdim=True)).exp().sum(2)
    *grads, result = on_npu(
        torch_npu.npu_dense_lightning_indexer_grad_kl_loss,
        laid_out(query[..., :8]),
        laid_out(key[..., :8]),
        *indexer,
        *(laid_out(one.float().view(-1, 2, 2)).transpose(-3, -2) for one in statistics),
        most,
        total,
        0.3,
        query_rope=laid_out(query[..., 8:]),
        key_rope=laid_out(key[..., 8:]),
        **options,
    )
    assert_close(result, loss.detach()[None], torch.float32, 50)
    for grad, one in zip(grads, exact, strict=True):
        assert_close(grad, laid_out(one.grad), F16)
