"""The fused optimizers that PyTorch lacks, against their formulas for one parameter."""

import copy
import math

import pytest
import torch

from torch_npu import optim
from torch_npu.optim.npu_fused_adadelta import NpuFusedAdadelta
from torch_npu.optim.npu_fused_rmsprop import NpuFusedRMSprop

B1, B2, EPS, DECAY, LR = 0.8, 0.6, 0.01, 0.2, 0.1
ADAM = {"betas": (B1, B2), "eps": EPS}
BERT = {"b1": B1, "b2": B2, "e": EPS}


def moments(state, grad):
    state["m"] = B1 * state.get("m", 0) + (1 - B1) * grad
    state["v"] = B2 * state.get("v", 0) + (1 - B2) * grad**2
    return state["m"], state["v"]


def lamb(p, grad, state, _step, total, options):
    m, v = moments(state, grad / max(total, 1) if options.get("use_global_grad_norm") else grad)
    update = m / (v.sqrt() + EPS) + DECAY * p
    trusts = not options.get("adam") and p.any() and update.any()
    return p - LR * update * (min(p.norm(), 10) / update.norm() if trusts else 1)


def bert_adam(p, grad, state, step, total, options):
    most, done = options.get("max_grad_norm", 1), step / options.get("t_total", math.inf)
    m, v = moments(state, grad * min(1, most / total) if most > 0 else grad)
    share = {
        "warmup_linear": (1 - done) / 0.7 if "t_total" in options else 1,
        "warmup_cosine": math.cos(math.pi * done / 2) ** 2,
        "warmup_poly": (1 - done) ** 0.5,
        "warmup_constant": 1,
    }[options.get("schedule", "warmup_linear")]
    share = done / 0.3 if done < options.get("warmup", -1) else share
    return p - LR * share * (m / (v.sqrt() + EPS) + DECAY * p)


def adamp(p, grad, state, step, _total, options):
    m, v = moments(state, grad)
    m = B1 * m + (1 - B1) * grad if options.get("nesterov") else m
    update, decay = m / ((v / (1 - B2 ** (step + 1))).sqrt() + EPS), DECAY
    for shape in [(len(p), -1), (1, -1)] if p.dim() > 1 else []:
        w, g, u = p.reshape(shape), grad.reshape(shape), update.reshape(shape)
        cosines = (w * g).sum(1).abs() / (w.norm(dim=1) + EPS) / (g.norm(dim=1) + EPS)
        if cosines.max() < options["delta"] / w.shape[1] ** 0.5:
            w = w / (w.norm(dim=1, keepdim=True) + EPS)
            update, decay = (u - w * (w * u).sum(1, keepdim=True)).view(p.shape), DECAY * 0.1
            break
    return p * (1 - LR * decay) - LR * update / (1 - B1 ** (step + 1))


def rmsprop_tf(p, grad, state, step, _total, options):
    p, grad = (p * (1 - DECAY), grad) if options.get("decoupled_decay") else (p, grad + DECAY * p)
    state["v"] = 0.9 * state.get("v", 1) + 0.1 * grad**2
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * grad * options.get("centered", 0)
    update = grad / (state["v"] - state["m"] ** 2 + EPS).sqrt()
    lr = LR * 0.5**step
    early, late = (lr, 1) if options.get("lr_in_momentum", True) else (1, lr)
    state["speed"] = options.get("momentum", 0) * state.get("speed", 0) + early * update
    return p - late * state["speed"]


SCHEDULED = [
    BERT | {"schedule": f"warmup_{name}", "warmup": 0.3, "t_total": 5, "max_grad_norm": -1}
    for name in ("linear", "cosine", "poly", "constant")
]
CASES = [
    (optim.NpuFusedLamb, lamb, ADAM),
    (optim.NpuFusedLamb, lamb, ADAM | {"adam": True, "use_global_grad_norm": True}),
    *[(optim.NpuFusedBertAdam, bert_adam, options) for options in [BERT, *SCHEDULED]],
    (optim.NpuFusedAdamP, adamp, ADAM | {"delta": 0.5}),
    (optim.NpuFusedAdamP, adamp, ADAM | {"delta": 1.5, "nesterov": True}),
    (optim.NpuFusedRMSpropTF, rmsprop_tf, {"eps": EPS, "decoupled_decay": True}),
    (optim.NpuFusedRMSpropTF, rmsprop_tf, {"eps": EPS, "momentum": 0.7, "centered": True}),
    (optim.NpuFusedRMSpropTF, rmsprop_tf, {"eps": EPS, "momentum": 0.7, "lr_in_momentum": False}),
]


@pytest.mark.parametrize(("kind", "formula", "options"), CASES)
def test_steps_follow_the_formula_through_a_checkpoint_and_a_copy(kind, formula, options):
    exact = [9 * torch.randn(3, 5), torch.randn(2, 3).t(), torch.zeros(4), torch.randn(())]
    params, states = [value.npu().requires_grad_() for value in exact], [{} for _ in exact]
    optimizer = kind(params, lr=LR, weight_decay=DECAY, **options)
    for step in range(5):
        grads = [torch.randn(value.shape).double() for value in exact]
        optimizer.zero_grad()
        torch.autograd.backward(params, [grad.float().npu() for grad in grads])
        optimizer.step()
        total = torch.cat([grad.flatten() for grad in grads]).norm()
        exact = [
            formula(p.double(), grad, state, step, total, options)
            for p, grad, state in zip(exact, grads, states, strict=True)
        ]
        optimizer.param_groups[0]["lr"] *= 0.5 if formula is rmsprop_tf else 1
        if step == 1:
            saved = copy.deepcopy(optimizer.state_dict())
            optimizer = kind(params, lr=7, **options)
            optimizer.load_state_dict(saved)
        elif step == 2:
            optimizer, params = copy.deepcopy((optimizer, params))
    actual = [param.detach().cpu().double() for param in params]
    torch.testing.assert_close(actual, exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "options"), [(kind, options) for kind, _, options in CASES[::2]])
def test_float16_stays_near_float32(kind, options):
    weight, grad = torch.randn(2, 4, 3).half()
    params = [weight.to("npu", dtype).requires_grad_() for dtype in (torch.half, torch.float)]
    for param in params:
        param.grad = grad.to(param)
    kind(params, lr=LR, **options).step()
    torch.testing.assert_close(params[0].float(), params[1], rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (NpuFusedAdadelta, "rho", 1.5),
        (NpuFusedRMSprop, "alpha", -1),
        (optim.NpuFusedRMSpropTF, "momentum", -1),
        (optim.NpuFusedLamb, "betas", (1, 0.5)),
        (optim.NpuFusedBertAdam, "warmup", 1),
        (optim.NpuFusedBertAdam, "schedule", "linear"),
        (optim.NpuFusedBertAdam, "t_total", 0),
    ],
)
def test_refusals(kind, name, value):
    with pytest.raises(ValueError, match=name):
        kind([torch.ones(1)], lr=1, **{name: value})
