import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

DRAWS = {
    "randn": lambda device: torch.randn(64, device=device),
    "randint": lambda device: torch.randint(1000, (64,), device=device),
    "randperm": lambda device: torch.randperm(64, device=device),
    "dropout": lambda device: F.dropout(torch.ones(64, device=device)),
    "multinomial": lambda device: torch.ones(100, device=device).multinomial(20),
    "rrelu": lambda device: F.rrelu(-torch.ones(64, device=device), training=True),
    "attention": lambda device: F.scaled_dot_product_attention(
        *[torch.ones(1, 1, 16, 8, device=device, dtype=torch.bfloat16)] * 3, dropout_p=0.5
    ),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_each_device_has_its_own_repeatable_sequence(draw):
    cpu_state, other_state = torch.get_rng_state(), torch.npu.get_rng_state(1)
    state = torch.npu.get_rng_state(0)
    first, second = draw("npu:0"), draw("npu:0")
    assert not first.equal(second)
    assert torch.get_rng_state().equal(cpu_state)
    assert torch.npu.get_rng_state(1).equal(other_state)
    assert draw("npu:1").cpu().equal(first.cpu())
    torch.npu.set_rng_state(state, 0)
    assert draw("npu:0").equal(first)


def test_the_state_is_a_seed_and_an_offset():
    torch.npu.manual_seed(123)
    torch.npu._set_rng_state_offset(8)
    assert torch.npu.get_rng_state().view(torch.int64).tolist() == [123, 8]
    assert torch.npu.initial_seed() == torch.npu.default_generators[0].initial_seed() == 123
    assert torch.npu.default_generators[1].initial_seed() == 0
    with pytest.raises(RuntimeError, match="multiple of 4"):
        torch.npu._set_rng_state_offset(3)
    with pytest.raises(RuntimeError, match="16 bytes, got 5056"):
        torch.npu.set_rng_state(torch.get_rng_state())
    assert torch.npu._get_rng_state_offset() == 8


def test_all_devices_at_once():
    torch.npu.seed_all()
    assert len({generator.initial_seed() for generator in torch.npu.default_generators}) == 1
    states = torch.npu.get_rng_state_all()
    before = torch.rand(4, device="npu:1")
    torch.npu.seed()
    torch.npu.set_rng_state_all(states)
    assert torch.rand(4, device="npu:1").equal(before)


def test_an_explicit_generator_is_independent():
    generator = torch.Generator("npu").manual_seed(7)
    default_state = torch.npu.get_rng_state()
    first = torch.rand(8, device="npu", generator=generator)
    twin = generator.clone_state()
    assert torch.rand(8, device="npu", generator=generator).equal(
        torch.rand(8, device="npu", generator=twin)
    )
    assert torch.rand(8, device="npu", generator=generator.manual_seed(7)).equal(first)
    assert torch.npu.get_rng_state().equal(default_state)
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        torch.rand(8, device="npu", generator=torch.Generator())


def test_successive_calls_are_well_distributed_and_uncorrelated():
    draws = torch.stack([torch.randn(4000, device="npu") for _ in range(20)]).cpu()
    assert abs(draws.mean()) < 0.02
    assert abs(draws.std() - 1) < 0.02
    assert (torch.corrcoef(draws) - torch.eye(20)).abs().max() < 0.08


@pytest.mark.parametrize("p", [0.25, 1.0])
def test_dropout_keeps_the_right_share(p):
    out = torch.native_dropout(torch.ones(20_000, device="npu"), p, True)[0]
    mask = out != 0
    assert mask.float().mean().item() == pytest.approx(1 - p, abs=0.02)
    torch.testing.assert_close(out, mask * (1 / (1 - p) if p < 1 else 0.0))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    x = torch.ones(256, device="npu", requires_grad=True)
    out = checkpoint(lambda t: F.dropout(t, 0.5) * t, x, use_reentrant=reentrant)
    out.sum().backward()
    assert x.grad.equal(2 * out.detach())
