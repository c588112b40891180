import re

import pytest
import torch

from moe.calls import LABELS, sample_calls
from moe.harness import to_npu
from support import run_python


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


# A valid call, what to change in it, and what the error must say.
REFUSALS = [
    ("permute", {"padded_mode": True}, "padded_mode must be false"),
    ("permute", {"tokens": torch.zeros(6, 2, 4)}, "tokens must be 2-D"),
    (
        "permute",
        {"tokens": ints(6, 8)},
        "tokens must be float32 or float16 or bfloat16 or int8, got int32",
    ),
    ("permute", {"indices": ints(5, 2)}, "for 6 tokens, got shape [5, 2]"),
    ("permute", {"indices": ints(6, 513)}, "topk must be from 1 to 512, got 513"),
    ("permute_grad_v2", {"num_topK": 0}, "topk must be from 1 to 512, got 0"),
    ("permute_grad_v2", {"tokens_size_0": 5}, "2 entries for each of 5 tokens, got 12"),
    ("permute_grad_v2", {"tokens_dtype": torch.half}, "the dtype of tokens must be"),
    ("unpermute", {"sorted_indices": ints(12).long()}, "sorted_indices must be int32, got int64"),
    ("unpermute", {"probs": torch.zeros(6, 3)}, "each of the 12 indices, got shape [6, 3]"),
    ("unpermute_grad", {"grad_unpermuted_tokens": torch.zeros(5, 8)}, "shape [6, 8], got [5, 8]"),
    ("unpermute_grad", {"grad_unpermuted_tokens": torch.zeros(6, 4)}, "shape [12, 4], got [12, 8]"),
    ("permute_ep", {"range": [1, 13]}, "range must end within the 12 indices, got 13"),
    ("permute_ep", {"range": [1, 2, 3]}, "range must be (start, end), got 3 values"),
    ("permute_ep", {"probs": torch.zeros(6, 2).half()}, "probs must be float32, got float16"),
    ("permute_ep_grad", {"range": [4, 3]}, "0 <= start <= end, got (4, 3)"),
    ("permute_ep_grad", {"range": [0, 8]}, "at least the range's 8 rows, got 7"),
    (
        "permute_ep_grad",
        {"permuted_probs_grad": torch.zeros(6)},
        "permuted_probs_grad must have at least",
    ),
    ("permute_ep_grad", {"num_topk": 5}, "divide the 12 indices, got 5"),
    ("unpermute_ep", {"num_topk": 3}, "num_topk must be the width of probs, 2, got 3"),
    ("unpermute_ep_grad", {"probs": torch.zeros(6, 2)}, "permuted_tokens is required"),
    ("map_permute", {"num_out_tokens": 25}, "num_out_tokens must be from 0 to 24, got 25"),
    ("map_permute", {"routing_map": ints(6, 4)}, "routing_map must be bool or int8"),
    ("map_permute_grad", {"tokens_num": 5}, "each of the 5 tokens must have as many rows"),
    ("map_unpermute", {"routing_map": None}, "routing_map is required"),
    ("map_unpermute_padded", {"restore_shape": [6, 9]}, "restore_shape must be [tokens, 8]"),
    ("softmax", {"k": 9}, "k must be from 0 to 8, got 9"),
    ("softmax", {"finished": ints(5).bool()}, "finished must have shape [6]"),
    ("softmax_v2", {"renorm": 2}, "renorm must be from 0 to 1"),
    ("gating", {"group_count": 3}, "group_count must divide the 8 experts, got 3"),
    ("gating", {"k": 5}, "k must be from 1 to 4, got 5"),
    ("gating", {"input_ids": ints(6)}, "input_ids is not supported"),
    ("init", {"active_num": -1}, "active_num must not be negative"),
    ("init_v2", {"active_expert_range": [2, 5]}, "start < end <= 4, got (2, 5)"),
    ("init_v2", {"expert_num": -1}, "expert_num must be from 1 to 5120"),
    ("init_v2", {"quant_mode": 4}, "quant_mode is not supported"),
    ("init_v2", {"x_dtype": 290}, "x_dtype is hifloat8"),
    ("init_v2_padded", {"expert_capacity": 7}, "expert_capacity must be from 1 to 6, got 7"),
    ("init_v2_padded", {"row_idx_type": 1}, "with drop_pad_mode 1, row_idx_type"),
    ("finalize", {"skip1": None}, "skip1 is required"),
    ("finalize", {"export_for_source_row": None}, "export_for_source_row is required"),
    ("finalize", {"drop_pad_mode": 1}, "must be 3-D"),
    ("count", {"num_expert": 2049}, "num_experts must be from 1 to 2048"),
    ("re_routing", {"idx_type": 1}, "idx_type must be 0, got 1"),
]


@pytest.mark.parametrize(("label", "changes", "message"), REFUSALS)
def test_bad_argument(label, changes, message):
    op, arguments = sample_calls()[label]
    with pytest.raises(RuntimeError, match=f"moe_.*{re.escape(message)}"):
        op(**to_npu(arguments | changes))


@pytest.mark.parametrize("label", LABELS)
def test_each_tensor_must_be_on_the_npu(label):
    op, arguments = sample_calls()[label]
    with pytest.raises(RuntimeError, match="must be on the npu device"):
        op(**arguments)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            with pytest.raises(RuntimeError, match="must be on the npu device"):
                op(**to_npu(arguments) | {name: value})


def test_tensors_on_two_devices():
    op, arguments = sample_calls()["permute"]
    with pytest.raises(RuntimeError, match="same device"):
        op(arguments["tokens"].to("npu:0"), arguments["indices"].to("npu:1"))


def test_chip_rules_warn_of_what_ascend_may_not_take():
    code = """
        x, indices = torch.zeros(2, 4).half().npu(), torch.zeros(2).int().npu()
        torch_npu.npu_moe_token_permute(x[:0], indices[:0])
        scales = torch.ones(2, 1).npu()
        torch_npu.npu_moe_finalize_routing(x, None, None, None, scales, indices, None)
    """
    warnings = run_python(code).stderr
    assert "moe-empty-tensor" in warnings
    assert "moe-weight-dtype" in warnings
