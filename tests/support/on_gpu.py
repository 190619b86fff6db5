"""Importing this moves a script that was written for the CPU to the GPU.

The script's tensors and its layers' weights are made on the CPU and then moved, so a seed gives the
numbers that it gave there. `torch.set_default_device` would not, and would put every op under a
function mode, which few real scripts do.
"""

import functools
import os
import sys

import torch

DEVICE = "cuda"
MOVED_FOR = (os.path.dirname(__file__), os.path.dirname(torch.nn.modules.__file__))
FACTORIES = """arange as_tensor empty eye from_numpy full linspace logspace normal ones rand randint
    randn randperm tensor zeros"""
FILLERS = ("normal_", "uniform_")


def moving(factory):
    @functools.wraps(factory)
    def make(*args, **options):
        if options.get("device") or not sys._getframe(1).f_code.co_filename.startswith(MOVED_FOR):
            return factory(*args, **options)
        requires_grad = options.pop("requires_grad", False)
        moved = factory(*args, **options).to(DEVICE)
        return moved.requires_grad_() if requires_grad else moved

    return make


def drawn_on_the_cpu(filler):
    def fill(tensor, *args, **options):
        if tensor.device.type != DEVICE:
            return filler(tensor, *args, **options)
        return tensor.copy_(filler(torch.empty_like(tensor, device="cpu"), *args, **options))

    return fill


for name in FACTORIES.split():
    setattr(torch, name, moving(getattr(torch, name)))
for name in FILLERS:
    setattr(torch.Tensor, name, drawn_on_the_cpu(getattr(torch.Tensor, name)))
to_numpy = torch.Tensor.numpy
torch.Tensor.numpy = lambda tensor, **options: to_numpy(tensor.cpu(), **options)
