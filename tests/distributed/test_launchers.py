"""The ways in which users start ranks."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torch_npu
from distributed.ranks import SEVERAL, case, launch
from support import ROOT, host_only, run_process, run_python
from torch_npu.distributed import _connect
from torch_npu.utils import collect_hccl_info

EXAMPLE = ROOT / "examples" / "expert_parallel.py"
# Nothing but the launcher may tell the ranks how many devices there are.
PLAIN = {"ANYNPU_DEVICES": None, "OMP_NUM_THREADS": 1}

# Host a runs this in a network namespace of its own, and makes host b inside it.
TWO_HOSTS = """
set -e
unshare --net sleep 100 & b=$!
trap 'kill $b' EXIT
while [ "$(readlink /proc/$b/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
on_b="nsenter --target $b --net"
ip link add name end_a type veth peer name end_b netns $b
ip address add 192.0.2.1/24 dev end_a; ip link set end_a up; ip link set lo up
$on_b sh -c 'ip address add 192.0.2.2/24 dev end_b; ip link set end_b up; ip link set lo up'
[ $# = 0 ] && exit
run="timeout 90 $1 -m torch.distributed.run --nnodes 2 --master-addr 192.0.2.1"
$on_b $run --node-rank 1 "$2" --steps 3 & second=$!
$run --node-rank 0 "$2" --steps 3
wait $second
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize(
    "launcher",
    ["torch.distributed.run", pytest.param("torch_npu.distributed.run", marks=pytest.mark.large)],
)
def test_the_example(launcher):
    options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    done = run_process("-m", launcher, *options, EXAMPLE, **PLAIN)
    assert "step 19: loss" in done.stdout


@pytest.mark.parametrize("size", SEVERAL[:1])
def test_accelerate(size, tmp_path):
    pytest.importorskip("accelerate")
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    script = Path(__file__).with_name("with_accelerate.py")
    # `accelerate launch` counts the devices, and so finds that the run is distributed.
    launcher = ["-m", "accelerate.commands.launch", *address]
    done = run_process(*launcher, script, ANYNPU_DEVICES=size, OMP_NUM_THREADS=1, HF_HOME=tmp_path)
    assert "trained with DistributedType.MULTI_NPU" in done.stdout


@host_only
def test_two_hosts():
    def in_namespace(*arguments):
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", TWO_HOSTS, "sh", *arguments]
        variables = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)

    if not all(map(shutil.which, ["ip", "unshare", "nsenter"])) or in_namespace().returncode != 0:
        pytest.skip("cannot make network namespaces")
    done = in_namespace(sys.executable, EXAMPLE)
    assert done.returncode == 0 and "step 2: loss" in done.stdout, done.stdout + done.stderr


def test_the_bandwidth_tool():
    options = ["--p", 2, "--b", "1K", "--e", "16K", "--f", 4, "--n", 2, "--w", 1]
    done = run_process("-m", "torch_npu.utils.collect_hccl_info", *options, **PLAIN)
    rows = [line.split("|") for line in done.stdout.splitlines() if "success" in line]
    assert [int(row[0]) for row in rows] == [1024, 4096, 16384]
    for size, microseconds, bandwidth, _ in rows:
        assert float(bandwidth) == pytest.approx(int(size) / float(microseconds) / 1e3, abs=1e-4)


def test_what_the_bandwidth_tool_checks():
    launch(__file__, 2)


@case
def each_test_of_the_tool(rank, size):
    for index, test in enumerate(collect_hccl_info._TESTS):
        dtype, op = list(collect_hccl_info._DTYPES)[index], list(collect_hccl_info._OPS)[index % 4]
        options = collect_hccl_info._parse(["--t", test, "--d", dtype, "--o", op, "--r", "1"])
        trial = collect_hccl_info._prepare(options, 50)
        if rank == 0 and test != "reduce_test":
            assert not torch.equal(trial.result.cpu(), trial.expected())
        trial.run()
        assert torch.equal(trial.result.cpu(), trial.expected())


@pytest.mark.parametrize(
    "arguments", ["--b 0", "--b 2M --e 1M", "--f 1", "--p 17", "--p 2 --r 2", "--multinode True"]
)
def test_the_bandwidth_tool_refuses(arguments):
    with pytest.raises(SystemExit, match="2"):
        collect_hccl_info._main(arguments.split())


def test_the_default_backend_and_a_cheap_import():
    run_python(
        """
        import sys
        import torch.distributed as dist

        assert not {"torch.distributed.tensor", "torch.distributed.fsdp"} & set(sys.modules)
        store = dist.HashStore()
        for backend in (None, "cpu:gloo,npu:hccl", "hccl"):
            dist.init_process_group(backend, store=store, rank=0, world_size=1, device_id=0)
            dist.all_reduce(x := torch.ones(2, device="npu"))
            assert "npu:hccl" in dist.get_backend_config() and x.tolist() == [1, 1]
            dist.destroy_process_group()
    """,
        GLOO_SOCKET_IFNAME="lo",
    )


@pytest.mark.parametrize(
    ("gpus", "nccl"),
    [
        ([""], False),
        (["aa"], True),
        (["a", "a"], False),
        (["a", "b"], True),
        (["ab", "ab", "cd", "cd"], True),
        (["ab", "ab", "ab"], False),
        (["abab", "abab"], False),
        (["ab", "bc"], False),
        (["a", ""], False),
    ],
)
def test_nccl_needs_a_gpu_for_each_rank(gpus, nccl):
    assert _connect._each_has_a_gpu([list(of_rank) for of_rank in gpus]) == nccl


def test_the_shortest_timeout_counts(monkeypatch):
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    assert _connect._timeout(options).seconds == 1800
    monkeypatch.setenv("HCCL_EXEC_TIMEOUT", "30")
    assert _connect._timeout(options).seconds == 30
    options.hccl_config = {"hccl_exec_timeout": 40}
    assert _connect._timeout(options).seconds == 40
    options.op_timeout = 20.0
    assert _connect._timeout(options).seconds == 20


def test_a_parallel_store():
    server = torch_npu.distributed.ParallelStore(port=0, is_server=True, wait_workers=False)
    torch_npu.distributed.ParallelStore(port=server.port).set("key", "value")
    assert isinstance(server, dist.Store) and server.get("key") == b"value"


def test_rpc_options_refuse_npu_tensors():
    make = torch_npu.distributed.rpc.options.NPUTensorPipeRpcBackendOptions
    assert make(num_worker_threads=3).num_worker_threads == 3
    with pytest.raises(NotImplementedError, match="CPU tensors only"):
        make().set_device_map("other", {0: 1})
