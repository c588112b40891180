import safetensors.torch
import torch


def test_tensors_load_onto_the_device(tmp_path):
    saved = {"weight": torch.randn(5, 7).bfloat16().npu(), "steps": torch.arange(3).npu()}
    safetensors.torch.save_file(saved, tmp_path / "model.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "model.safetensors", device="npu:0")
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0, check_device=True)
