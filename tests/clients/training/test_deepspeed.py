from pathlib import Path

from support import run_process


def test_zero_2_trains_with_no_setting():
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    run_process(
        *launcher.split(),
        *["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"],
        Path(__file__).with_name("zero.py"),
        ANYNPU_DEVICES=None,
        ASCEND_HOME_PATH=None,
    )
