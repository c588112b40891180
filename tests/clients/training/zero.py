"""One rank of ZeRO-2 training, beside plain PyTorch on the CPU with the whole batch."""

import copy

import deepspeed
import torch
from torch.nn.functional import mse_loss

torch.manual_seed(0)
reference = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.SiLU(), torch.nn.Linear(32, 4))
x, y = torch.randn(2, 8, 16), torch.randn(2, 8, 4)
config = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096},
    "gradient_clipping": 0,
}
model = copy.deepcopy(reference)
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
assert engine.device.type == "npu" and torch.distributed.get_backend() == "hccl"
optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, weight_decay=0.1)

rank = torch.distributed.get_rank()
for _ in range(10):
    engine.backward(mse_loss(engine(x[rank].to(engine.device)), y[rank].to(engine.device)))
    engine.step()
    optimizer.zero_grad()
    mse_loss(reference(x), y).backward()
    optimizer.step()

for trained, expected in zip(model.parameters(), reference.parameters(), strict=True):
    torch.testing.assert_close(trained.cpu(), expected, rtol=1e-3, atol=1e-4)
torch.distributed.destroy_process_group()
