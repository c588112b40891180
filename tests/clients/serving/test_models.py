"""Tiny models under unchanged vllm-ascend, against transformers in float32 on the CPU."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from support import run_process

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.03,
}
ATTENTION = {"num_key_value_heads": 2, "head_dim": 128}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True}
CONFIGS = {
    "qwen3": transformers.Qwen3Config(**SIZES, **ATTENTION),
    "qwen3_moe": transformers.Qwen3MoeConfig(**SIZES, **ATTENTION, **EXPERTS, num_experts=8),
}


def graphs(mode):
    return {"compilation_config": {"cudagraph_mode": mode, "cudagraph_capture_sizes": [2, 4]}}


MODES = {
    "eager": {"enforce_eager": True},
    "piecewise": graphs("PIECEWISE"),
    "full": graphs("FULL_DECODE_ONLY"),
    "tensor_parallel": {"tensor_parallel_size": 2, **graphs("PIECEWISE")},
    "expert_parallel": {
        "tensor_parallel_size": 2,
        "enable_expert_parallel": True,
        "enforce_eager": True,
    },
}
CASES = [(name, mode) for name in CONFIGS for mode in MODES]
CASES.remove(("qwen3", "expert_parallel"))


def tiny_model(name):
    """Its weights are exact in bfloat16."""
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if "norm" in key:
                weight.uniform_(0.5, 1.5)
    return model.eval()


def largest_error(model, folder, **settings):
    """Over every token of a batch of prompts, one of which spans two blocks of the cache."""
    prompts = [torch.randint(512, (length,)).tolist() for length in (5, 17, 126)]
    settings |= {"model": str(folder), "max_num_seqs": 4, "max_num_batched_tokens": 256}
    result = folder / "result.json"
    script = Path(__file__).with_name("generate.py")
    run_process(script, json.dumps(settings), json.dumps(prompts), result, ANYNPU_MEMORY="2GiB")

    errors = []
    for prompt, answer in zip(prompts, json.loads(result.read_text()), strict=True):
        tokens = torch.tensor(answer["tokens"])
        assert len(tokens) == len(prompt) + 6
        with torch.no_grad():
            table = model.float()(tokens[None]).logits[0, :-1].log_softmax(-1)
        errors.append(table.gather(1, tokens[1:, None])[:, 0] - torch.tensor(answer["scores"]))
    error = torch.cat(errors).abs().max().item()
    print(f"largest error: {error:.4f}")
    return error


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_log_probabilities(name, mode, tmp_path):
    model = tiny_model(name)
    model.save_pretrained(tmp_path)
    assert largest_error(model, tmp_path, **MODES[mode]) < 0.05
