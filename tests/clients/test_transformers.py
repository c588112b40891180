import peft
import pytest
import torch
import transformers
from transformers.integrations import npu_flash_attention


def small_llama(**settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    return transformers.AutoModelForCausalLM.from_config(config, **settings)


def lora_trainer(folder):
    lora = peft.LoraConfig(
        r=4, lora_dropout=0.2, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    rows = [(torch.arange(16) + start) % 64 for start in range(0, 64, 4)]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=12,
        save_steps=6,
        logging_steps=1,
        per_device_train_batch_size=4,
        learning_rate=0.02,
        disable_tqdm=True,
    )
    return transformers.Trainer(
        peft.get_peft_model(small_llama(), lora),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )


def test_trainer_fine_tunes_with_peft_and_resumes(tmp_path):
    whole = lora_trainer(tmp_path / "whole")
    whole.train()
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert whole.model.device.type == "npu"
    assert losses[-1] < 0.8 * losses[0]

    # With dropout, the weights agree only if the device's random state is restored too.
    resumed = lora_trainer(tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-6"))
    torch.testing.assert_close(
        resumed.model.state_dict(), whole.model.state_dict(), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(("padding", "layout"), [(0, "BSND"), (5, "TND")])
def test_flash_attention_equals_eager_attention(padding, layout, monkeypatch):
    layouts, attend = [], npu_flash_attention.npu_fusion_attention

    def watched(*arguments, **options):
        layouts.append(options.get("input_layout") or arguments[4])
        return attend(*arguments, **options)

    monkeypatch.setattr(npu_flash_attention, "npu_fusion_attention", watched)
    tokens, mask = torch.randint(64, (3, 20)).npu(), torch.ones(3, 20, dtype=torch.long).npu()
    mask[1, 20 - padding :] = 0
    results = []
    for implementation in ("flash_attention_2", "eager"):
        model = small_llama(attn_implementation=implementation, dtype=torch.float16).npu()
        output = model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))
        output.loss.backward()
        results.append((output.logits[mask == 1], [weight.grad for weight in model.parameters()]))
    assert layouts == [layout] * 2
    torch.testing.assert_close(*results, rtol=0.02, atol=0.01)
