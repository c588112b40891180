import contextlib
import copy
import warnings

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from torch_npu import optim

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3, "amsgrad": True}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3, "amsgrad": True}),
    ("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 0.01, "weight_decay": 0.2}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.7, "eps": 0.1, "weight_decay": 0.2, "momentum": 0.8, "centered": True}),
]
cases = pytest.mark.parametrize(("name", "options"), CASES)
pytestmark = pytest.mark.filterwarnings("error:NpuFused")


class Pair:
    """A fused optimizer on npu beside PyTorch's on the CPU, in float32, with two groups each."""

    def __init__(self, name, options, device="npu", dtypes=(torch.float32,) * 4):
        values = [torch.randn(3, 5), torch.randn(7), torch.randn(2, 3).t(), torch.randn(())]
        self.ours = [v.to(device, t).requires_grad_() for v, t in zip(values, dtypes, strict=True)]
        self.theirs = [p.detach().cpu().float().requires_grad_() for p in self.ours]
        self.fused, self.plain = (
            kind([{"params": params[:3]}, {"params": params[3:], "lr": 0.02}], **options)
            for kind, params in [
                (getattr(optim, f"NpuFused{name}"), self.ours),
                (getattr(torch.optim, name), self.theirs),
            ]
        )

    def backward(self, used=range(4)):
        for index in used:
            grad = torch.randn(self.ours[index].shape).half()
            for param in (self.ours[index], self.theirs[index]):
                param.backward(grad.to(param))

    def train(self, steps, used=range(4), **tolerance):
        for _ in range(steps):
            self.backward(used)
            for optimizer in (self.fused, self.plain):
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
                optimizer.param_groups[0]["lr"] *= 0.9
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            torch.testing.assert_close(ours.cpu().float(), theirs, **tolerance)


@cases
def test_steps_match_pytorchs_even_when_a_parameter_joins_late(name, options):
    pair = Pair(name, options, "npu:1")
    pair.train(3, used=[0, 2, 3])
    assert pair.fused.get_combined_params()[0].numel() == 22
    pair.train(3)
    assert pair.fused.get_combined_grads()[0].numel() == 29


@cases
def test_each_dtype_has_a_buffer(name, options):
    options = options if name == "SGD" else {"eps": 1e-3, **options}
    pair = Pair(name, options, dtypes=(torch.half, torch.float, torch.half, torch.float))
    pair.train(3, atol=1e-2, rtol=1e-2)
    assert [(b.dtype, len(b)) for b in pair.fused.get_combined_params()] == [
        (torch.float, 8),
        (torch.half, 21),
    ]


@cases
def test_state_dicts_load_in_the_same_optimizer_and_in_pytorchs(name, options):
    pair = Pair(name, options)
    pair.train(2)
    ours, theirs = (copy.deepcopy(o.state_dict()) for o in (pair.fused, pair.plain))
    pair.train(1)
    pair.fused.load_state_dict(theirs)
    pair.plain.load_state_dict(ours)
    pair.train(2)


def test_the_default_eps_vanishes_in_float16():
    param = torch.ones(1, dtype=torch.half, device="npu", requires_grad=True)
    param.grad = torch.zeros_like(param)
    optim.NpuFusedAdam([param]).step()
    assert param.isnan()


def test_replaced_gradients_and_parameters_are_followed_with_a_warning():
    pair = Pair(*CASES[4])
    pair.train(1)
    for param in pair.ours + pair.theirs:
        param.grad = None
    with pytest.warns(UserWarning, match="was replaced"):
        pair.train(1, used=[0, 1])
    pair.ours[1].data = pair.ours[1].data.clone()
    with pytest.warns(UserWarning, match="was replaced"):
        pair.train(1)
    pair.train(1)


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
@pytest.mark.parametrize("max_norm", [0.5, 100])
def test_clipping(norm_type, max_norm):
    pair = Pair(*CASES[0], dtypes=(torch.half, torch.float) * 2)
    pair.backward()
    norm = pair.fused.clip_grad_norm_fused_(max_norm, norm_type)
    expected = torch.nn.utils.clip_grad_norm_(pair.theirs, max_norm, norm_type)
    torch.testing.assert_close(norm.cpu(), expected)
    for ours, theirs in zip(pair.ours, pair.theirs, strict=True):
        torch.testing.assert_close(ours.grad.cpu().float(), theirs.grad, atol=1e-5, rtol=2e-3)


def test_a_closure_and_parameters_that_share_a_storage():
    params = [part.detach().requires_grad_() for part in torch.arange(4.0).npu().split(2)]

    def closure():
        (loss := (params[0] * params[1]).sum()).backward()
        return loss

    assert optim.NpuFusedSGD(params, lr=1).step(closure).item() == 3
    assert [param.tolist() for param in params] == [[-2, -2], [2, 2]]


def offload(optimizer, _params):
    for state in optimizer.state.values():
        for name in [name for name in state if name != "step"]:
            state[name] = state[name].cpu().to(state[name].device, copy=True)


def lay_state_out_anew(optimizer, _params):
    for state in optimizer.state.values():
        for name in [name for name in state if name != "step"]:
            state[name] = state[name].t().contiguous().t() * 0.5


def restart_count(optimizer, _params):
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = torch.tensor(0.0)


def freeze(_optimizer, params):
    params[1].requires_grad_(False).grad = None


def replace_group(optimizer, _params):
    optimizer.param_groups[0] = optimizer.param_groups[0] | {"lr": 0.03}


def drop_a_parameter(optimizer, params):
    optimizer.param_groups[0]["params"] = params[1:]
    optimizer.state.pop(params[0], None)


def load_maximize(optimizer, _params):
    state = copy.deepcopy(optimizer.state_dict())
    state["param_groups"][0]["maximize"] = True
    optimizer.load_state_dict(state)


def combine(optimizer, _params):
    if hasattr(optimizer, "get_combined_params"):
        optimizer.get_combined_params(), optimizer.get_combined_grads()


CHANGES = [
    offload,
    lay_state_out_anew,
    restart_count,
    freeze,
    replace_group,
    load_maximize,
    combine,
    lambda optimizer, _: optimizer.state.clear(),
    lambda optimizer, params: optimizer.state.pop(params[0], None),
    lambda _, params: params[1].requires_grad_(),
    lambda optimizer, _: optimizer.param_groups[0]["params"].reverse(),
    drop_a_parameter,
    lambda optimizer, _: optimizer.param_groups[0].update(decoupled_weight_decay=True),
    lambda _, params: setattr(params[0], "grad", None),
]


@given(
    st.sampled_from(CASES),
    st.sampled_from(["apart", "tied", "twice", "slices", "outsider"]),
    st.lists(st.sampled_from(CHANGES), min_size=1, max_size=5),
)
def test_steps_follow_pytorchs_through_any_change(case, sharing, changes):
    def run(kind, device):
        warnings.simplefilter("ignore")
        weight = torch.linspace(-1, 1, 6).view(2, 3).to(device)
        first, second = {
            "tied": (weight, weight.t()),
            "slices": (weight[:1], weight[1:]),
            "outsider": (weight.t(), weight + 1),
        }.get(sharing, (weight, weight + 1))
        params = [torch.nn.Parameter(value) for value in (first, second, weight * 2)]
        optimizer = kind(params + params[:1] * (sharing == "twice"), **case[1])
        for change in [*changes, lambda *_: None]:
            for _ in range(2):
                optimizer.zero_grad(False)
                sum((param * 3).sin().sum() for param in params).backward()
                optimizer.step()
            change(optimizer, params)
        moments = [{k: v for k, v in optimizer.state[p].items() if k != "step"} for p in params]
        return weight, params, [param.grad for param in params], moments

    # PyTorch itself loses track of the state of such parameters.
    assume(sharing != "twice" or (case[0] != "SGD" and load_maximize not in changes))
    if sharing in ("tied", "twice") and case[1].get("weight_decay", case[0] == "AdamW"):
        with pytest.raises(RuntimeError, match="share memory cannot have a weight_decay"):
            run(getattr(optim, f"NpuFused{case[0]}"), "npu")
        return
    ours = run(getattr(optim, f"NpuFused{case[0]}"), "npu")
    theirs = run(getattr(torch.optim, case[0]), "cpu")
    torch.testing.assert_close(ours, theirs, check_device=False, atol=1e-3, rtol=1e-3)


def test_the_buffers_stay_the_parameters_and_gradients():
    pair = Pair(*CASES[5])
    pair.train(1)
    params, grads = pair.fused.get_combined_params()[0], pair.fused.get_combined_grads()[0]
    pair.fused.load_state_dict(pair.fused.state_dict())
    pair.train(1)
    assert pair.fused.get_combined_params()[0] is params
    params.detach().fill_(2), grads.fill_(3)
    assert all((param == 2).all() and (param.grad == 3).all() for param in pair.ours)


def test_clearing_and_clipping_leave_a_gradients_neighbours_alone():
    bucket, param = torch.ones(4, device="npu"), torch.ones(2, device="npu", requires_grad=True)
    param.grad = bucket[1:3]
    optimizer = optim.NpuFusedSGD([param], lr=1)
    assert optimizer.clip_grad_norm_fused_(1, 1).item() == 2
    assert bucket.tolist() == pytest.approx([1, 0.5, 0.5, 1])
    optimizer.zero_grad()
    assert bucket.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("warm", [False, True])
@cases
def test_a_captured_step_replays_rightly_or_is_refused(name, options, warm):
    pair, graph = Pair(name, options), torch.npu.NPUGraph()
    pair.backward()
    for optimizer in (pair.fused, pair.plain) * warm:
        optimizer.step()
    replays = name == "SGD" and (warm or "momentum" not in options)
    refusal = contextlib.nullcontext() if replays else pytest.raises(RuntimeError, match="step")
    with refusal, torch.npu.graph(graph):
        pair.fused.step()
    for _ in range(3):
        graph.replay() if replays else pair.fused.step()
        pair.plain.step()
    pair.train(0)


def test_refusals():
    def with_grad(**options):
        param = torch.ones(2, requires_grad=True, **options)
        param.sum().backward()
        return [param]

    with pytest.raises(TypeError, match="float32 or float16"):
        optim.NpuFusedAdam(with_grad(device="npu", dtype=torch.bfloat16)).step()
    with pytest.raises(RuntimeError, match="one npu device"):
        optim.NpuFusedAdam(with_grad()).step()
    params = with_grad(device="npu")
    for call, message in [
        (lambda: optim.NpuFusedAdam(params).zero_grad(set_to_none=True), "set_to_none"),
        (lambda: optim.NpuFusedAdamW(params, betas=(0.9, 1)), "betas"),
        (lambda: optim.NpuFusedAdam(params, eps=-1), "eps"),
        (lambda: optim.NpuFusedSGD(params), "lr"),
        (lambda: optim.NpuFusedSGD(params, lr=1, nesterov=True), "Nesterov"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_base_class_needs_an_update():
    param = torch.ones(2, device="npu", requires_grad=True)
    param.grad = torch.full_like(param, 3)
    optimizer = optim.NpuFusedOptimizerBase([param], {})
    assert optimizer.get_combined_grads()[0].tolist() == [3, 3]
    with pytest.raises(NotImplementedError):
        optimizer.step()
