"""An LSTM in each direction."""

import torch
from torch import Tensor, nn

from torch_npu.contrib._shared import warn_deprecated


class BiLSTM(nn.Module):
    """From `[length, batch, input_size]` to `[length, batch, 2 * hidden_size]`."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        warn_deprecated("BiLSTM", "torch.nn.LSTM")
        super().__init__()
        self.fw_rnn = nn.LSTM(input_size, hidden_size)
        self.bw_rnn = nn.LSTM(input_size, hidden_size)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([self.fw_rnn(inputs)[0], self.bw_rnn(inputs.flip(0))[0].flip(0)], -1)
