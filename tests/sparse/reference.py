"""DeepSeek's sparse attention in float64, over dense scores, and batches in each layout."""

import itertools
import math

import torch
from hypothesis import strategies as st

ROWS, KEYS, BLOCK = 4, 32, 16
LAYOUTS = [("BSND", "BSND"), ("TND", "TND"), ("BSND", "PA_BSND"), ("TND", "PA_BSND")]
lengths = st.lists(
    st.tuples(st.integers(0, ROWS), st.integers(0, KEYS)), min_size=1, max_size=3
).filter(lambda pairs: all(map(any, zip(*pairs, strict=True))))


class Batch:
    """Its tensors are padded: [B, ROWS, ...] for the queries, and [B, KEYS, ...] for the keys."""

    def __init__(self, pairs, layouts=LAYOUTS[0], mode=3):
        self.rows, self.keys = map(torch.tensor, zip(*pairs, strict=True))
        self.layouts, self.mode, self.size = layouts, mode, len(pairs)
        self.live = torch.arange(ROWS) < self.rows[:, None]
        self.stored = torch.arange(KEYS) < self.keys[:, None]
        self.table = torch.randperm(self.size * KEYS // BLOCK).view(self.size, -1)
        self.visible = self.live[:, :, None] & self.stored[:, None]
        if mode == 3:
            last = torch.arange(ROWS) + (self.keys - self.rows)[:, None]
            self.visible &= torch.arange(KEYS) <= last[..., None]

    def per_query(self, *shape, dtype=torch.float16):
        return torch.randn(self.size, ROWS, *shape).to(dtype)

    def per_key(self, *shape, dtype=torch.float16):
        return torch.randn(self.size, KEYS, *shape).to(dtype)

    def queries(self, tensor):
        return tensor[self.live] if self.layouts[0] == "TND" else tensor

    def cache(self, tensor):
        """A paged one holds NaN where there is no key, and has gaps between its blocks."""
        if self.layouts[1] != "PA_BSND":
            return (tensor[self.stored] if self.layouts[1] == "TND" else tensor).npu()
        rows = tensor.clone()
        rows.view(torch.uint8)[~self.stored] = 255
        blocks = rows.view(torch.uint8).view(
            -1, BLOCK, *tensor.shape[2:-1], tensor.shape[-1] * tensor.itemsize
        )
        blocks = blocks[self.table.flatten().argsort()]
        return torch.stack([blocks, blocks], 1).npu().view(tensor.dtype)[:, 1]

    def lengths(self):
        both = zip((self.rows, self.keys), self.layouts, strict=True)
        return [(x.cumsum(0) if layout == "TND" else x).int().npu() for x, layout in both]

    def options(self, key):
        """`key` is how the operator's arguments name the keys."""
        names = ["actual_seq_lengths_query", f"actual_seq_lengths_{key}", "layout_query"]
        names += [f"layout_{key}", "sparse_mode"]
        options = dict(zip(names, [*self.lengths(), *self.layouts, self.mode], strict=True))
        if self.layouts[1] == "PA_BSND":
            options["block_table"] = (
                self.table.masked_fill(~self.stored[:, ::BLOCK], -1).int().npu()
            )
        return options

    def choose(self, width, run=1):
        """Random indices, some of which end early, and the keys that they leave visible."""
        room = min(KEYS, int(self.keys.sum())) if self.layouts[1] == "TND" else KEYS
        indices = torch.rand(self.size, ROWS, -(-room // run)).argsort(2)
        indices = torch.nn.functional.pad(indices, (0, width), value=-1)[..., :width]
        indices.masked_fill_(
            torch.arange(width) >= torch.randint(2 * width, (self.size, ROWS, 1)), -1
        )
        chosen = (indices[..., None] == torch.arange(KEYS) // run).any(2)
        return indices[:, :, None].int(), chosen & self.visible

    def ends(self):
        return [list(itertools.accumulate(x.tolist())) for x in (self.rows, self.keys)]


def index_scores(query, key, weights):
    products = torch.einsum("bsnd,bkd->bsnk", query.double(), key[:, :, 0].double())
    return (products.relu() * weights.double()[..., None]).sum(2)


def attention_weights(query, key, scale, seen, sinks=None):
    """[B, S, N, K], and the logsumexp."""
    scores = scale * torch.einsum("bsnd,bkd->bsnk", query.double(), key[:, :, 0].double())
    last = torch.full((query.shape[2],), -1e300, dtype=torch.float64) if sinks is None else sinks
    scores = scores.masked_fill(~seen[:, :, None], -math.inf)
    logits = torch.cat([scores, last.double()[:, None].expand(*scores.shape[:3], 1)], 3)
    return logits.softmax(3)[..., :-1], logits.logsumexp(3)


def attend(query, key, value, scale, seen, sinks=None):
    weights, logsumexp = attention_weights(query, key, scale, seen, sinks)
    return weights @ value[:, None, :, 0].double(), logsumexp
