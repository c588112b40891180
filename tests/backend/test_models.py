"""Whole models, unchanged."""

import copy
import re

import pytest
import torch
import transformers

from support import ROOT, run_process

EXAMPLE = ROOT / "examples/train_moe.py"
CONFIGS = [
    transformers.LlamaConfig(
        vocab_size=200,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    ),
    transformers.GPT2Config(
        vocab_size=200, n_embd=64, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2
    ),
]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.model_type)
def test_a_language_model_matches_the_cpu_and_generates(config):
    native = transformers.AutoModelForCausalLM.from_config(config).eval()
    moved = copy.deepcopy(native).to("npu")
    tokens = torch.randint(3, 200, (2, 12))
    mask = (torch.arange(12) >= torch.tensor([[0], [4]])).long()

    outcomes = []
    for model in (moved, native):
        inputs = {"input_ids": tokens.to(model.device), "attention_mask": mask.to(model.device)}
        result = model(
            **inputs, labels=inputs["input_ids"].masked_fill(mask.to(model.device) == 0, -100)
        )
        result.loss.backward()
        text = model.generate(**inputs, max_new_tokens=8, do_sample=False, pad_token_id=0)
        outcomes.append(
            [result.logits.cpu()[mask.bool()], model.lm_head.weight.grad.cpu(), text.cpu()]
        )
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)
    sampled = moved.generate(
        tokens.npu(), max_new_tokens=4, min_new_tokens=4, do_sample=True, top_p=0.9
    )
    assert sampled.shape == (2, 16)


def test_the_example_learns():
    printed = run_process(EXAMPLE, "--steps", 40).stdout
    first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", printed).groups())
    assert last < 0.6 * first
    assert "tokens per second" in printed
    assert len(printed.partition("sample: ")[2]) > 100


@pytest.mark.parametrize(("contents", "message"), [(None, "Cannot read"), ("hello", "too short")])
def test_the_example_explains_a_bad_file(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "text").write_text(contents)
    done = run_process(EXAMPLE, tmp_path / "text", check=False)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_the_readmes_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["tokens"].grad.eq(1).all()
