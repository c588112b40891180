"""A replay gives what eager steps would, or is refused."""

import copy
import gc

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import torch_npu
from support import run_python

HOST_STATE, STALE = "graph-host-state", "graph-stale-input"

KINDS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer)
    if kind not in (optim.Optimizer, optim.SparseAdam, optim.LBFGS)
]


class CountsInPython(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=1 / self.steps)


def capture(function):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = function()
    return graph, result


def optimizer_of(kind, device="npu", lr=0.1, **options):
    parameter = nn.Parameter(torch.linspace(-1, 1, 6, device=device).view(2, 3))
    parameter.grad = torch.linspace(1, 2, 6, device=device).view(2, 3)
    return parameter, kind([parameter], lr=lr, **options)


def on_the_cpu(kind, steps, **options):
    parameter, optimizer = optimizer_of(kind, "cpu", **options)
    for _ in range(steps):
        optimizer.step()
    return parameter


@pytest.mark.parametrize("warm_steps", [0, 1])
@pytest.mark.parametrize("kind", [*KINDS, CountsInPython], ids=lambda kind: kind.__name__)
def test_a_step_replays_or_is_refused_and_leaves_the_optimizer_as_it_was(kind, warm_steps):
    options = {"momentum": 0.9} if kind is optim.SGD else {}
    parameter, optimizer = optimizer_of(kind, **options)
    for _ in range(warm_steps):
        optimizer.step()
    try:
        step = capture(optimizer.step)[0].replay
    except RuntimeError as error:
        assert "captur" in str(error) and not (kind is optim.SGD and warm_steps)
        step = optimizer.step
    for _ in range(5):
        step()
    expected = on_the_cpu(kind, warm_steps + 5, **options)
    assert_close(
        parameter,
        expected,
        check_device=False,
        atol=1e-2 * (kind.__name__ == "Muon") + 1e-4,
        rtol=0,
    )


CAPTURABLE = [
    (kind, {"capturable": True, "foreach": foreach})
    for kind in KINDS
    for foreach in (False, True)
    if "capturable" in optimizer_of(kind, "cpu")[1].defaults
] + [(optim.AdamW, {"fused": True})]


@pytest.mark.filterwarnings("ignore:.*capturable=True")
@pytest.mark.parametrize(("kind", "options"), CAPTURABLE)
def test_optimizers_that_count_on_the_device_replay(kind, options):
    parameter, optimizer = optimizer_of(kind, **options)
    with pytest.raises(RuntimeError, match="captur"):
        capture(optimizer.step)  # Each replay would make the state anew.
    optimizer.step()
    graph, _ = capture(optimizer.step)
    for _ in range(7):
        graph.replay()
    assert_close(parameter, on_the_cpu(kind, 8), check_device=False, atol=1e-4, rtol=1e-4)


def test_a_compiled_step_is_refused_too_if_it_counts_on_the_host():
    parameter, optimizer = optimizer_of(optim.Adam)
    step = torch.compile(optimizer.step, backend="eager")
    step()
    if optimizer.state[parameter]["step"].is_cpu:  # Newer compilers move it to the device.
        with pytest.raises(RuntimeError, match=HOST_STATE):
            capture(step)
        return
    graph, _ = capture(step)
    for _ in range(7):
        graph.replay()
    assert_close(parameter, on_the_cpu(optim.Adam, 8), check_device=False, atol=1e-4, rtol=1e-4)


def test_a_compiled_step_is_captured_without_compiling_again():
    parameter, optimizer = optimizer_of(optim.Adam, capturable=True)
    step = torch.compile(optimizer.step, backend="eager")
    step()
    step()
    with torch.compiler.set_stance("fail_on_recompile"):
        capture(step)[0].replay()
    assert optimizer.state[parameter]["step"].item() == 3


def test_a_refusal_that_is_caught_still_ends_the_capture():
    _, optimizer = optimizer_of(CountsInPython)

    def step():
        with pytest.raises(RuntimeError, match=r"CountsInPython\.step sets steps"):
            optimizer.step()

    with pytest.raises(RuntimeError, match=HOST_STATE):
        capture(step)


def test_a_schedule_reaches_a_replay_through_a_tensor_only():
    def scheduled(lr):
        parameter, optimizer = optimizer_of(optim.SGD, lr=lr, fused=True)
        schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        optimizer.step()
        with pytest.raises(RuntimeError, match=f"scheduler counts.*{HOST_STATE}"):
            capture(schedule.step)
        graph, _ = capture(optimizer.step)
        for _ in range(2):
            graph.replay()
            schedule.step()
        return parameter

    expected = torch.linspace(-1, 1, 6) - 2.5 * torch.linspace(1, 2, 6)
    assert_close(scheduled(torch.ones((), device="npu")).cpu().flatten(), expected)
    with pytest.raises(RuntimeError, match=f"another lr, 0.5 in place of 1.0.*{STALE}"):
        scheduled(1.0)


def test_a_replay_does_not_write_to_a_state_that_was_replaced():
    _, optimizer = optimizer_of(optim.SGD, momentum=0.9)
    optimizer.step()
    graph, _ = capture(optimizer.step)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with pytest.raises(RuntimeError, match=f"loaded another state.*{STALE}"):
        graph.replay()


def test_a_scaler_must_have_its_scale_and_step_outside():
    parameter, optimizer = optimizer_of(optim.SGD)
    scaler = torch.npu.amp.GradScaler(init_scale=4, growth_interval=1)
    with pytest.raises(RuntimeError, match=f"makes its scale.*{HOST_STATE}"):
        capture(lambda: scaler.scale(parameter.detach()))
    scaler.scale(parameter)
    graph, scaled = capture(lambda: scaler.scale(torch.ones((), device="npu")))
    for expected in (4, 8):
        graph.replay()
        assert scaled.item() == expected
        scaler.step(optimizer), scaler.update()
    with pytest.raises(RuntimeError, match="captur"):
        capture(lambda: scaler.step(optimizer))


def test_autocast_casts_the_weights_at_each_replay():
    layer, x = nn.Linear(2, 1, bias=False).npu(), torch.ones(2, device="npu")
    with torch.autocast("npu", torch.float16), torch.no_grad():
        layer(x)
        graph, y = capture(lambda: layer(x))
        layer.weight.fill_(3)
        assert layer(x).item() == 6
    graph.replay()
    assert y.item() == 6


def upload(values):
    return values.to("npu", non_blocking=True)


USES = {
    "scalar": lambda x, count: x * count[0],
    "upload": lambda x, count: x * upload(count),
    "computed": lambda x, count: x * upload((count.double() + count).sqrt().float() ** 2 / 2),
    "staged": lambda x, count: x * upload(count.pin_memory()),
}


@pytest.mark.parametrize("name", [*USES, "number"])
@pytest.mark.parametrize("first", [False, True])
def test_a_count_on_the_cpu_is_refused(name, first):
    x, count = torch.ones(2, device="npu"), torch.ones(1)

    def step():
        count.add_(int(first))
        USES.get(name, lambda x, count: x * count.item())(x, count)
        count.add_(int(not first))

    with pytest.raises(RuntimeError, match=rf"CPU tensor of shape.*{HOST_STATE}"):
        capture(step)


@pytest.mark.parametrize("name", USES)
def test_a_cpu_tensor_must_keep_its_values(name):
    x, both = torch.ones(2, device="npu"), torch.full((2,), 3.0)
    graph, y = capture(lambda: USES[name](x, both[:1]))
    both[1] = 5
    graph.replay()
    assert_close(y.cpu(), torch.full((2,), 3.0))
    both.numpy()[0] = 5
    with pytest.raises(RuntimeError, match=f"changed since the capture.*{STALE}"):
        graph.replay()


def test_random_numbers_from_the_cpu_are_refused():
    with pytest.raises(RuntimeError, match=f"drawn on the CPU.*{HOST_STATE}"):
        capture(lambda: upload(torch.randn(3) * 2))


def test_what_the_host_does_on_the_side_is_its_own_business():
    x, calls, scratch = torch.zeros(2, device="npu"), torch.zeros(()), torch.zeros(2)

    def step():
        calls.add_(1)
        assert torch.rand(()) < 2  # As models do that drop layers.
        return sum(upload(scratch.fill_(value)) for value in (1, 2)) + x

    graph, y = capture(step)
    calls.zero_(), scratch.zero_()
    graph.replay()
    assert y.tolist() == [3, 3]


MOVES = {
    "resize": lambda x: x.resize_(1 << 20),
    "storage": lambda x: x.untyped_storage().resize_(0),
    "data": lambda x: setattr(x, "data", torch.zeros_like(x)),
    "set": lambda x: x.set_(torch.zeros_like(x)),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_tensor_must_stay_where_it_was(name):
    x = torch.ones(4, device="npu")
    graph, _ = capture(lambda: x[1:] + 1)
    MOVES[name](x)
    with pytest.raises(RuntimeError, match=STALE):
        graph.replay()


def test_a_graph_keeps_the_pinned_memory_that_it_reads():
    inputs = [torch.full((256,), 2.0).pin_memory()]
    graph, y = capture(lambda: upload(inputs[0]) + 1)
    inputs.clear(), gc.collect()
    other = torch.zeros(256).pin_memory()
    graph.replay()
    assert y.unique().tolist() == [3] and not other.any()


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize(("use", "words"), [(torch.sin, "sin reads"), (torch.sin_, "sin_ writes")])
def test_a_replay_refuses_freed_memory(when, use, words):
    inputs = [torch.ones(256, device="npu")]
    graph, _ = capture(lambda: use(inputs.pop() if when == "during" else inputs[0]) * 1)
    inputs.clear()
    with pytest.raises(RuntimeError, match=rf"{words} .*\[256\].*graph-freed-memory"):
        graph.replay()


def test_memory_lives_while_any_view_of_it_does():
    whole, shape_only = torch.ones(8, device="npu"), [torch.ones(4, device="npu")]
    graph, y = capture(
        lambda: whole[:4] + torch_npu._C._weak_ref_tensor(whole)[4:] + shape_only[0].new_ones(4)
    )
    whole = whole[7:]
    shape_only.clear()
    graph.replay()
    assert y.tolist() == [3] * 4


def test_waived_rules_give_what_ascend_does():
    code = """
        x, graph = torch.ones(1, device="npu"), torch.npu.NPUGraph()
        count = torch.zeros(())
        with torch.npu.graph(graph, auto_dispatch_capture=True):
            y = x * count.add_(1)
        graph.update([{"unknown": 1}]), graph.replay(), graph.replay()
        assert y.item() == 1
        del x  # Here, its memory stays the graph's.
        other = torch.zeros(1, device="npu")
        graph.update([{"unknown": 1}]), graph.replay()
        assert y.item() == 1
    """
    run_python(code, ANYNPU_WAIVE=f"{HOST_STATE},graph-update-key,graph-freed-memory")
