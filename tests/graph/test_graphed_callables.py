import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close


def test_graphed_modules_train_as_on_the_cpu():
    reference = nn.Sequential(
        nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8)),
        nn.Sequential(nn.GELU("tanh"), nn.Linear(8, 2)),
    )
    model = copy.deepcopy(reference).npu()
    samples = (torch.ones(5, 4).npu(),), (torch.ones(5, 8).npu().requires_grad_(),)
    assert torch.npu.make_graphed_callables(tuple(model), samples) == tuple(model)

    for _ in range(2):
        batches = torch.randn(2, 5, 4)
        for module, device in ((reference, "cpu"), (model, "npu")):
            module.zero_grad()
            for batch in batches:  # Gradients accumulate.
                module(batch.to(device)).square().sum().backward()
            for weight in module.parameters():
                weight.data.sub_(weight.grad, alpha=0.01)
        assert_close(model.state_dict(), reference.state_dict(), check_device=False)

    with pytest.raises(RuntimeError, match="must have shapes"):
        model(torch.ones(1, 4).npu())
    assert_close(model.eval()(torch.ones(1, 4).npu()).cpu(), reference(torch.ones(1, 4)))


def test_a_graphed_function_keeps_structure_and_does_not_run_again():
    calls = []

    def function(pair, unused):
        calls.append(None)
        return {"product": pair[0] * pair[1], "largest": pair[0].argmax()}

    def arguments():
        a, b, c = (torch.randn(3, device="npu", requires_grad=True) for _ in range(3))
        return (a, b), c

    graphed = torch.npu.make_graphed_callables(function, arguments(), 2, allow_unused_input=True)
    (a, b), unused = arguments()
    result = graphed((a, b), unused)
    result["product"].sum().backward()
    assert (len(calls), unused.grad, result["largest"].item()) == (3, None, a.argmax().item())
    assert_close((result["product"], a.grad, b.grad), (a * b, b, a))


def test_what_a_graph_would_get_wrong_is_refused():
    module, sample = nn.Linear(2, 2).npu(), (torch.ones(2).npu(),)
    with pytest.raises(RuntimeError, match="only tensors"):
        torch.npu.make_graphed_callables(torch.add, (*sample, 1))
    with pytest.raises(RuntimeError, match="cache_enabled"), torch.autocast("npu"):
        torch.npu.make_graphed_callables(module, sample)
    module.register_forward_hook(print)
    with pytest.raises(RuntimeError, match="hooks"):
        torch.npu.make_graphed_callables(module, sample)


def test_calls_disturb_neither_their_arguments_nor_each_other():
    weight, sample = torch.full((2,), 2.0).npu().requires_grad_(), torch.ones(2).npu()
    graphed = torch.npu.make_graphed_callables(
        lambda a, b: a.add_(1) * b * weight, (sample, sample)
    )
    results = [graphed(torch.zeros(2).npu(), sample * 3), graphed(a := sample * 4, sample)]
    assert [t[0].item() for t in (*results, a, sample)] == [6, 10, 5, 1]
    for expected in (5, 10):
        results[1].sum().backward(retain_graph=True)
        assert weight.grad.tolist() == [expected] * 2
    with pytest.raises(RuntimeError, match=r"overwritten.*graph-stale-input"):
        results[0].sum().backward()
    with pytest.raises(RuntimeError, match="must have dtypes"):
        graphed(sample.half(), sample)


def test_callables_that_share_a_pool_must_keep_their_order():
    x = torch.ones(2).npu().requires_grad_()
    first, second = torch.npu.make_graphed_callables((torch.exp, torch.sin), ((x,), (x,)))
    with pytest.raises(RuntimeError, match="overwritten"):
        first(second(x)).sum().backward()


def test_a_call_that_was_not_captured_runs_eagerly():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0)).npu(), torch.ones(2).npu()
    torch.npu.make_graphed_callables(model, (x,))
    with torch.autocast("npu", torch.float16):
        assert model(x).dtype == torch.float16
    model(trained := x.clone().requires_grad_()).sum().backward()
    assert trained.grad is not None
    model[1].eval()
    assert_close(model(x), model[0](x))
