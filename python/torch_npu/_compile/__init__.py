"""torch.compile on npu. docs/compile.md says how the parts fit."""

# Importing Dynamo loads several modules of this package, so none of them may be halfway then.
import torch._dynamo  # noqa: F401
