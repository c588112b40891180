"""An index that is out of range raises, however it is launched, and the device works on."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from support import held_back

aten = torch.ops.aten
ROWS = 5


def column(i):
    return i[:, None].expand(-1, ROWS)


def padded(i):
    return torch.stack([i, torch.full_like(i, -100)], 1)


def image(x):
    return x[:3, :1].reshape(1, 1, 1, 3)


def ctc(x, i):
    return F.ctc_loss(x.log_softmax(1)[:, None].expand(-1, 3, -1), padded(i), [5] * 3, [1] * 3, 3)


def gradient_of(function):
    return lambda x, i: torch.autograd.grad(function(x.requires_grad_(), i).sum(), x)[0]


# Each takes a 5 x 5 matrix and three indices, and gives the name in the error. Those that wrap take
# -5 to 4, and the others 0 to 4.
WRAPPING = {
    "index": lambda x, i: x[i],
    "index, third list": lambda x, i: x.expand(5, 5, 5)[i * 0, i * 0, i],
    "index, after a slice": lambda x, i: x[:2, i],
    "index_put": lambda x, i: x.index_put_((i,), x[:3] * 2),
    "index_put, adding": lambda x, i: x.index_put((i, i * 0), x[0, :3], accumulate=True),
    "index_fill": lambda x, i: x.index_fill_(1, i, 7),
    "take": lambda x, i: x[0].take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i[None], 1),
    "take_along_dim, out": lambda x, i: torch.take_along_dim(x, i[None], 1, out=x.new_empty(0)),
    "put": lambda x, i: x[0].put_(i, x[1, :3] * 2),
}
STRICT = {
    "index_select": lambda x, i: x.index_select(-1, i),
    "index_select, int32": lambda x, i: x.index_select(0, i.int()),
    "index_select, stepped": lambda x, i: x.index_select(0, padded(i)[:, 0]),
    "index_add": lambda x, i: x.index_add_(0, i, x[:3] * 2),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:3]),
    "index_copy, in place": lambda x, i: x.index_copy_(1, i, x[:, :3] * 2),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:3], "amax"),
    "gather": lambda x, i: x.gather(0, column(i)),
    "gather, stepped": lambda x, i: x.gather(0, torch.stack([padded(i)] * 2, 1)[..., 0]),
    "gather, many": lambda x, i: x[0].gather(0, i.repeat(3000)),
    "gather, backward": gradient_of(lambda x, i: x.gather(0, column(i))),
    "scatter": lambda x, i: x.scatter(0, column(i), x),
    "scatter, a value": lambda x, i: x.scatter_(1, i[None], 7),
    "scatter_add": lambda x, i: x.scatter_add(0, column(i), x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, column(i), x, "amin"),
    "searchsorted": lambda x, i: torch.searchsorted(
        x[0] * 0, x[0], sorter=torch.cat([i, i[:1], i[:1]])
    ),
    "one_hot": lambda _, i: F.one_hot(i, ROWS),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding, backward": gradient_of(lambda x, i: F.embedding(i[None], x)),
    "embedding_renorm": lambda x, i: torch.embedding_renorm_(x, i, 0.5, 2),
    "embedding_dense_backward": lambda x, i: aten.embedding_dense_backward(x[:3], i, 5, -1, False),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "embedding_bag, backward": gradient_of(lambda x, i: F.embedding_bag(i[None], x, mode="sum")),
    "nll_loss": lambda x, i: F.nll_loss(x[:3], i),
    "nll_loss2d": lambda x, i: F.nll_loss(x[:3, :, None, None], i[:, None, None]),
    "nll_loss_backward": lambda x, i: aten.nll_loss_backward(
        x[0, 0], x[:3], i, None, 2, -100, x[0, 0]
    ),
    "cross_entropy": gradient_of(lambda x, i: F.cross_entropy(x[:3], i, x[0].detach().abs())),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:3], i),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x[:3], column(i)),
    "ctc_loss": ctc,
    "max_unpool2d": lambda x, i: aten.max_unpool2d(image(x), i.view(1, 1, 1, 3), [1, 5]),
    "max_unpool3d": lambda x, i: aten.max_unpool3d(
        image(x), i.view(1, 1, 1, 3), [1, 1, 5], [1] * 3, [0] * 3
    ),
    "adaptive_max_pool2d_backward": lambda x, i: aten.adaptive_max_pool2d_backward(
        image(x), x[0].view(1, 1, 1, 5), i.view(1, 1, 1, 3)
    ),
}
CASES = WRAPPING | STRICT


def matrix():
    return torch.randn(ROWS, ROWS, generator=torch.Generator().manual_seed(0))


@contextlib.contextmanager
def raises_once(pattern):
    with pytest.raises(RuntimeError, match=pattern):
        yield
        torch.npu.current_stream().synchronize()
    torch.npu.synchronize()


@pytest.mark.filterwarnings("ignore:.*(beta|fall back)")
@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_bad_index_raises_and_a_good_one_then_works(name, on_side_stream):
    call, lowest = CASES[name], -ROWS if name in WRAPPING else 0
    with torch.npu.stream(torch.npu.Stream() if on_side_stream else None):
        for bad in (ROWS, lowest - 2, 1 << 30):
            operator = name.partition(",")[0]
            with raises_once(rf"^(?=.*{operator}).* {bad} is out of bounds"):
                call(matrix().npu(), torch.tensor([1, bad, 2]).npu())
        good = torch.tensor([lowest, ROWS - 1, 2])
        assert_close(call(matrix().npu(), good.npu()).cpu(), call(matrix(), good))


def bags(offsets):
    return F.embedding_bag(offsets.new_tensor([0, 1, 2, 3]), matrix().to(offsets.device), offsets)


def repeat(repeats):
    return torch.repeat_interleave(repeats, output_size=6)


def fill_masked(picks):
    return picks.masked_scatter(picks.bool(), picks[:2] + 4)


def solve_symmetric(pivots):
    factors = matrix()[:3, :3].tril().to(pivots.device)
    return torch.linalg.ldl_solve(factors, pivots.int(), factors)


def solve(pivots):
    factors = matrix()[:3, :3].to(pivots.device)
    return torch.linalg.lu_solve(factors, pivots.int(), factors)


@pytest.mark.filterwarnings("ignore:.*fall back")
@pytest.mark.parametrize(
    ("call", "good", "bad", "message"),
    [
        (bags, [0, 2, 4], [1, 2, 4], "embedding_bag.*offset 1 "),
        (bags, [0, 2, 2], [0, 3, 2], "embedding_bag.*offset 2 "),
        (bags, [0, 0, 1], [0, 1, 9], "embedding_bag.*offset 9 "),
        (repeat, [1, 0, 5], [1, -1, 6], "repeat_interleave: repeat -1 "),
        (repeat, [6, 0, 0], [2, 2, 3], "repeat_interleave.*output_size 6, got 7"),
        (fill_masked, [1, 0, 1], [1, 1, 1], "masked_scatter.*picks 3 .* the 2 of source"),
        (torch.repeat_interleave, [1, 0, 2], [1, -3, 2], "repeat_interleave: repeat -3 "),
        (solve_symmetric, [1, 2, 3], [1, 2, 90], "ldl_solve: pivot 90 "),
        (solve, [3, 2, 3], [1, 0, 3], "lu_solve: pivot 0 "),
    ],
)
def test_lists_with_other_rules(call, good, bad, message):
    with raises_once(message):
        call(torch.tensor(bad).npu())
    assert_close(call(torch.tensor(good).npu()).cpu(), call(torch.tensor(good)))


def test_what_stays_legal():
    x, target = matrix(), torch.tensor([0, -100, 4, 4, 1])
    mask = torch.tensor([True, False, True, False, False])
    for call in (
        F.cross_entropy,
        lambda x, t: F.nll_loss(x, t.clamp(min=0).byte()),
        lambda x, t: F.cross_entropy(x, t.abs(), ignore_index=100),
        lambda x, t: F.multilabel_margin_loss(x[0], t.clamp(min=-1)),
        lambda x, t: x[:0].index_select(0, t[:0]),
        lambda x, t: x[0, 0].gather(0, t[0]),
        lambda x, t: x[:2, :, None].expand(2, 5, 9).transpose(0, 1)[mask.to(x.device), :, t[2] + 4],
    ):
        assert_close(call(x.npu(), target.npu()).cpu(), call(x, target))


def test_indices_on_the_cpu_and_an_empty_dimension():
    x = matrix().npu()
    with raises_once("aten::index: index 9 is out of bounds"):
        x[torch.tensor([9])]
    with raises_once("aten::index_select.*size 0"):
        x[:0].index_select(0, torch.tensor([0]).npu())


@pytest.mark.parametrize("name", ["index", "index_copy, in place", "embedding", "nll_loss"])
def test_each_replay_of_a_graph_is_checked(name):
    x, index, graph = matrix().npu(), torch.tensor([1, 0, 2]).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = CASES[name](x, index)
    for bad in (7, 8):
        index[1] = bad
        with raises_once(f" {bad} is out of bounds"):
            graph.replay()
    x.copy_(matrix())
    index[1] = 4
    graph.replay()
    assert_close(result.cpu(), CASES[name](matrix(), index.cpu()))


@pytest.mark.parametrize("name", ["take_along_dim", "one_hot", "embedding"])
def test_the_composites_that_we_replace_trace_with_dynamic_shapes(name):
    compiled = torch.compile(CASES[name], backend="aot_eager", dynamic=True, fullgraph=True)
    index = torch.tensor([-1 if name in WRAPPING else 1, 0, 2])
    assert_close(compiled(matrix().npu(), index.npu()).cpu(), CASES[name](matrix(), index))


def test_checking_does_not_wait():
    x, index = matrix().npu(), torch.tensor([[1]]).npu()
    x.gather(0, index).mul(2).cpu()  # Loads the kernels.
    bad = index * 9
    with raises_once("aten::gather.* 9 is out"), held_back():
        x.gather(0, bad)


@pytest.mark.parametrize("name", ["index_put", "index_add", "index_copy, in place", "put"])
def test_nothing_outside_the_tensor_is_written(name):
    whole = torch.zeros(3, ROWS, ROWS).npu()
    whole[1] = 1
    for bad in (ROWS, -ROWS - 1):
        with raises_once("out of bounds"):
            CASES[name](whole[1], torch.tensor([1, bad, 2]).npu())
    assert not whole[::2].any()


@given(st.data())
def test_index_copy_in_any_layout(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=6))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    order = data.draw(st.permutations(range(len(shape))))
    dtype = data.draw(st.sampled_from([torch.int8, torch.half, torch.int32, torch.complex64]))
    target = torch.randint(99, shape).to(dtype).permute(order)
    index = torch.randperm(target.size(dim))[: data.draw(st.integers(0, 4))]
    source = -target.narrow(dim, 0, len(index)).contiguous()
    result = target.npu().index_copy_(dim, index.npu(), source.npu())
    assert_close(result.cpu(), target.index_copy_(dim, index, source), rtol=0, atol=0)
