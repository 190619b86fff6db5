"""A simulated accelerator, "sim", on which the device's code paths run with no GPU.

Its memory is the host's and its kernels are the CPU's. As on CUDA, mixing devices raises, backward
runs on autograd's device threads, and optimizers choose foreach kernels. It counts launches by
CUDA's rules for foreach ops and `cat`, and counts each wait. Work is done at once, so it shows no
race between streams, and by its events each launch takes 1 ms.
It can fail for good, and warns of what a forked process frees.
It has no sparse tensors, RNN cells or Inductor.

The first use compiles `device.cpp`, which takes about a minute and needs g++.
"""

import contextlib
import functools
import importlib.util
import types
import zlib
from collections import Counter
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("device.cpp").read_text()
CACHE = Path(__file__).parents[3] / ".pytest_cache" / "simdevice"

_OWN = {"empty.memory_format", "empty_strided", "_copy_from", "record_stream", "copy_", "_to_copy"}
_COMPOSITE = ("_foreach_", "convolution.", "convolution_backward.")  # one kernel on CUDA
_LOWER = "linear matmul mm addmm bmm baddbmm conv1d conv2d conv3d scaled_dot_product_attention"
_FLOAT32 = """softmax.int log_softmax.int layer_norm group_norm cross_entropy_loss nll_loss mse_loss
    l1_loss binary_cross_entropy_with_logits exp log rsqrt reciprocal softplus pow.Tensor_Scalar"""
_COLLECTIVES = """allreduce_ broadcast_ allgather_ _allgather_base_ reduce_scatter_
    _reduce_scatter_base_ barrier"""


def _ops():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    ops = {"views": [], "kernels": []}
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        if space != "aten" or name in _OWN:
            continue
        if has_kernel(full, "CPU") or f"{name}.".startswith(_COMPOSITE):
            base, _, overload = name.partition(".")
            result = torch._C._get_schema(f"aten::{base}", overload).returns[:1]
            is_view = result and result[0].alias_info and not result[0].alias_info.is_write
            ops["views" if is_view or base in ("set_", "is_set_to") else "kernels"].append(name)
    lists = {"lower": _LOWER, "float32": _FLOAT32, "collectives": _COLLECTIVES}
    return ops | {kind: names.split() for kind, names in lists.items()}


@functools.cache
def _native():
    name = f"simdevice_{zlib.crc32((SOURCE + torch.__version__).encode()):x}"
    folder = CACHE / name
    if (built := folder / f"{name}.so").exists():
        spec = importlib.util.spec_from_file_location(name, built)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module
    from torch.utils.cpp_extension import load_inline

    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-O0", "-std=c++20"]
    return load_inline(
        name, SOURCE, extra_cflags=flags, build_directory=str(folder), no_implicit_headers=True
    )


@contextlib.contextmanager
def _on_stream(stream):
    with stream or contextlib.nullcontext():
        yield


def _device_module():
    """What `torch.cuda` is to CUDA."""
    module, accelerator = types.ModuleType("torch.sim"), torch.accelerator
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 2,
        current_device=accelerator.current_device_index,
        set_device=accelerator.set_device_index,
        device=lambda device: accelerator.device_index(getattr(device, "index", device)),
        synchronize=accelerator.synchronize,
        current_stream=accelerator.current_stream,
        stream=_on_stream,
        Stream=lambda device="sim", priority=0: torch.Stream(device, priority=priority),
        Event=lambda **options: torch.Event("sim", **options),
        is_current_stream_capturing=_native().is_capturing,
        manual_seed_all=lambda seed: None,  # it shares the CPU's generator
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


@functools.cache
def install():
    """Call it before the process's first backward, which fixes autograd's threads."""
    torch.utils.rename_privateuse1_backend("sim")
    _native().install(_ops())
    torch._register_device_module("sim", _device_module())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _add_copies_between_devices()


@contextlib.contextmanager
def counting():
    """The Counter is filled as the block ends."""
    seen, before = Counter(), Counter(_native().counts())
    try:
        yield seen
    finally:
        seen.update(Counter(_native().counts()) - before)


def drains(seen):
    """The waits in a finished count that had no work queued behind them."""
    assert seen, "nothing is counted until the block has ended"
    return [what for what in seen if what.startswith("sync") and what != "sync event"]


@contextlib.contextmanager
def capturing():
    """`torch.cuda` reports the capture too, since that is where callers ask."""
    real = torch.cuda.is_initialized, torch.cuda.is_current_stream_capturing
    torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
    _native().set_capturing(True)
    try:
        yield
    finally:
        _native().set_capturing(False)
        torch.cuda.is_initialized, torch.cuda.is_current_stream_capturing = real


def fail_after(calls):
    """As after an assert in a kernel: the device takes that many calls, and fails all later ones.
    To free pinned memory then aborts the process, as it does on CUDA."""
    _native().fail_after(calls + 1)


def allocated_bytes():
    return _native().allocated_bytes()


def take_peak_bytes():
    """The most since the last call, with the copies that CUDA's reductions make."""
    return _native().take_peak_bytes()


def ported(source):
    """A script written for the CPU, with its lines where they were."""
    return source.replace('"cpu"', '"sim"').replace(".numpy()", ".cpu().numpy()")


def _add_copies_between_devices():
    """What `nn.DataParallel` needs, and only a CUDA build has."""

    def on(index):
        return torch.device("sim", index)

    def scatter(tensor, devices, sizes, dim, streams):
        chunks = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
        return [chunk.to(on(index)) for chunk, index in zip(chunks, devices, strict=False)]

    torch._C._scatter = scatter
    torch._C._gather = lambda tensors, dim, index: torch.cat(
        [t.to(on(index)) for t in tensors], dim
    )
    torch._C._broadcast_coalesced = lambda tensors, devices, _: [
        [tensor.to(on(index)) for tensor in tensors] for index in devices
    ]
