"""Tiny models under unchanged vllm-ascend, against transformers in float32 on the CPU."""

import json
from pathlib import Path

import pytest
import safetensors.torch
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
}
ATTENTION = {"num_key_value_heads": 2, "head_dim": 128}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True}
CONFIGS = {
    "qwen3": transformers.Qwen3Config(**SIZES, **ATTENTION),
    "qwen3_moe": transformers.Qwen3MoeConfig(**SIZES, **ATTENTION, **EXPERTS, num_experts=8),
    "deepseek_v3": transformers.DeepseekV3Config(
        **SIZES,
        **EXPERTS,
        num_key_value_heads=4,
        q_lora_rank=128,
        n_routed_experts=16,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    ),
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
CASES = [("qwen3", mode) for mode in MODES if mode != "expert_parallel"]
CASES += [("qwen3_moe", mode) for mode in MODES] + [("deepseek_v3", "eager")]


def tiny_model(name):
    """Its weights are exact in bfloat16."""
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if "norm" in key:
                weight.uniform_(0.5, 1.5)
    return model.eval()


def errors_of(model, folder, **settings):
    """For each token of a batch of prompts, one of which spans two blocks of the cache."""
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
    errors = torch.cat(errors).abs()
    print(f"largest error {errors.max():.4f}, mean {errors.mean():.4f}")
    return errors


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_log_probabilities(name, mode, tmp_path):
    model = tiny_model(name)
    model.save_pretrained(tmp_path)
    errors = errors_of(model, tmp_path, **MODES[mode])
    # A near tie between experts may fall either way in bfloat16. DeepSeek weighs its experts 2.5
    # times as much, so that counts for more. The mean shows a wrong routing.
    assert errors.max() < (0.15 if name == "deepseek_v3" else 0.05) and errors.mean() < 0.005


def test_int8_experts(tmp_path):
    """A W8A8 checkpoint as ModelSlim writes it. The reference has the same rounded weights."""
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    rounded, stored, kinds = {}, {}, {}
    for name, weight in safetensors.torch.load_file(file).items():
        rounded[name], parts, kind = weight, {name: weight}, "FLOAT"
        if name.endswith("_proj.weight"):
            scale = (weight.abs().amax(1, keepdim=True) / 127).float()
            integers = (weight / scale).round().clamp(-127, 127).to(torch.int8)
            rounded[name], kind = integers * scale, "W8A8_DYNAMIC"
            parts = {name: integers, f"{name}_scale": scale, f"{name}_offset": 0 * scale}
        stored |= parts
        kinds |= dict.fromkeys(parts, kind)
    safetensors.torch.save_file(rounded, file)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    file.unlink()
    safetensors.torch.save_file(stored, tmp_path / "quant_model_weights.safetensors")
    (tmp_path / "quant_model_description.json").write_text(json.dumps(kinds))

    errors = errors_of(model, tmp_path, quantization="ascend", enforce_eager=True)
    assert errors.max() < 0.1 and errors.mean() < 0.01
