"""The 950 has no stft; computing it on the CPU works."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "950"
import torch

import torch_npu  # noqa: F401

warnings.simplefilter("error")


def spectrum(wave):
    window = torch.hann_window(16).to(wave.device)
    return torch.view_as_real(torch.stft(wave, 16, 4, window=window, return_complex=True))


wave = torch.randn(1, 256, device="npu")
assert spectrum(wave.cpu()).npu().shape == (1, 9, 65, 2)
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)stft|fft"):
    spectrum(wave).cpu()
