"""Sets torch's environment before importing it, and lists what was imported before and after."""
import os
import sys

print([name for name in ("torch", "numpy", "msgspec") if name in sys.modules])
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import torch  # noqa: E402

print(torch.get_num_threads(), "torch._dynamo" in sys.modules)
weight = torch.ones(4, requires_grad=True)
weight.square().sum().backward()
print(weight.grad, "torch._dynamo" in sys.modules, torch.cuda.is_initialized())
