"""With `--device`, sends the script's own requests for CUDA to that device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..compat import devices
from ..compat.patches import Patches, hide_our_frames, uncounted
from .devices import chosen_device, has_gpus

_Tensor = torch.Tensor
_TO, _PARSE_TO = _Tensor.to, devices.parse_to


def _is_cuda(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


class _Redirection(TorchFunctionMode):
    def __init__(self, target: torch.device) -> None:
        super().__init__()
        self.target = target

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _Tensor.cuda:
            layout = kwargs.get("memory_format", torch.preserve_format)
            func, args, kwargs = _Tensor.to, (args[0], self.target), {"memory_format": layout}
        elif "device" in kwargs and _is_cuda(kwargs["device"]):
            kwargs = {**kwargs, "device": self.target}
        elif func is _TO and len(args) > 1 and _is_cuda(args[1]):
            args = (args[0], self.target, *args[2:])
        elif func is _PARSE_TO and args and _is_cuda(args[0]):
            args = (self.target, *args[1:])
        elif func is _Tensor.type and len(args) > 1 and getattr(args[1], "is_cuda", False):
            func, args = _Tensor.to, (args[0], self.target, args[1].dtype)
        elif func is _Tensor.pin_memory and self.target.type != "cuda":
            return args[0]
        if self.target.type != "cuda" and kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        try:
            return func(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise


def redirect_cuda(
    request: str | None, patches: Patches, unchecked: Callable[[str, str], None]
) -> None:
    """It lasts until the patches are undone: a script that has lost its runner still needs its
    device. An error here is not caught, since the script would run on the wrong device."""
    if request in (None, "cuda") or (request == "auto" and has_gpus()):
        return  # the script's own choice among the GPUs stands
    _CudaRedirect(chosen_device(request), patches, unchecked).install()


class _CudaRedirect:
    def __init__(
        self, target: torch.device, patches: Patches, unchecked: Callable[[str, str], None]
    ) -> None:
        self._target, self._patches, self._unchecked = target, patches, unchecked
        self._mode: _Redirection | None = None

    def install(self) -> None:
        target = self._target
        self._mode = _Redirection(target)
        self._mode.__enter__()
        self._patches.on_undo(self._leave_mode)
        for owner, name in devices.calls_that_leave_modes():
            self._under_mode(owner, name)
        devices.with_default_device_class(self._redirect_default_device)
        self._redirect_generators()
        devices.restore_storages_with(self._patches, self._restore)
        if target.type == "cuda":
            devices.when_cuda_starts(functools.partial(torch.cuda.set_device, target))
            for name in ("set_device", "synchronize"):
                self._redirect_argument(torch.cuda, name, 0)
        else:
            self._stand_in_for_cuda()

    def _leave_mode(self) -> None:
        if self._mode:
            self._mode.__exit__(None, None, None)
            self._mode = None

    def _redirect_default_device(self, kind: Any) -> None:
        if kind and self._mode:
            self._redirect_argument(kind, "__init__", 1)

    def _under_mode(self, owner: Any, name: str) -> None:
        function, target = getattr(owner, name), self._target

        @functools.wraps(function)
        @uncounted
        def under_mode(*args: Any, **kwargs: Any) -> Any:
            try:
                with _Redirection(target):
                    return function(*args, **kwargs)
            except BaseException as error:
                hide_our_frames(error)
                raise

        self._patches.set(owner, name, under_mode)

    def _rewrite(self, owner: Any, name: str, edit: Callable[[list[Any], Any], None]) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        @uncounted
        def rewritten(*args: Any, **kwargs: Any) -> Any:
            edit(positional := list(args), kwargs)
            try:
                return function(*positional, **kwargs)
            except BaseException as error:
                hide_our_frames(error)
                raise

        self._patches.set(owner, name, rewritten)

    def _redirect_argument(self, owner: Any, name: str, position: int) -> None:
        def edit(args: list[Any], kwargs: dict[str, Any]) -> None:
            if len(args) > position and _is_cuda(args[position]):
                args[position] = self._target
            elif _is_cuda(kwargs.get("device")):
                kwargs["device"] = self._target

        self._rewrite(owner, name, edit)

    def _redirect_generators(self) -> None:
        real, target = torch.Generator, self._target

        class Kind(type(real)):  # type: ignore[misc]
            def __instancecheck__(cls, instance: Any) -> bool:
                return isinstance(instance, real)

        class Generator(real, metaclass=Kind):  # type: ignore[misc, valid-type]
            def __new__(cls, device: Any = "cpu") -> Any:
                return real(target if _is_cuda(device) else device)

        self._patches.set(torch, "Generator", Generator)

    def _restore(self, storage: Any, location: str) -> Any:
        """For `map_location`, and for checkpoints that were saved from a GPU."""
        if self._mode is None or not location.startswith("cuda"):
            return None
        return storage if self._target.type == "cpu" else storage.to(device=self._target)

    def _stand_in_for_cuda(self) -> None:
        target, patches = self._target, self._patches
        wait = torch.mps.synchronize if target.type == "mps" else lambda: None
        stand_ins: dict[str, Callable[..., Any]] = {
            "synchronize": lambda *_, **__: wait(),
            "set_device": lambda device: None,
            "reset_peak_memory_stats": lambda *_, **__: None,
        }
        if not has_gpus():  # or else torch itself needs the real ones
            stand_ins["current_device"] = lambda: 0
            stand_ins["get_device_name"] = lambda device=None: str(target)
            patches.set(torch.cuda.device, "__enter__", lambda self: None)
            patches.set(torch.cuda.device, "__exit__", lambda self, *error: False)
        for name, stand_in in stand_ins.items():
            patches.set(torch.cuda, name, stand_in)
        self._rewrite(torch.autocast, "__init__", self._switching_off("autocast", "device_type"))
        self._rewrite(torch.amp.GradScaler, "__init__", self._switching_off("GradScaler", "device"))
        if torch.distributed.is_available():
            self._rewrite(torch.distributed, "init_process_group", _use_gloo)
            self._rewrite(torch.nn.parallel.DistributedDataParallel, "__init__", _drop_device_ids)

    def _switching_off(self, what: str, keyword: str) -> Callable[[list[Any], Any], None]:
        def edit(args: list[Any], kwargs: dict[str, Any]) -> None:
            device = args[1] if len(args) > 1 else kwargs.get(keyword, "cuda")
            if (
                device == "cuda"
                and kwargs.get("enabled", True)
                and not torch.compiler.is_compiling()
            ):
                text = f"CUDA {what}: it does nothing on {self._target}, so precision differs"
                self._unchecked(f"cuda {what}", text)
                if len(args) <= 3:  # or else `enabled` may be among them
                    kwargs["enabled"] = False

        return edit


def _use_gloo(args: list[Any], kwargs: dict[str, Any]) -> None:
    kwargs.pop("device_id", None)
    if args and "nccl" in str(args[0]):
        args[0] = "gloo"
    elif "nccl" in str(kwargs.get("backend")):
        kwargs["backend"] = "gloo"


def _drop_device_ids(args: list[Any], kwargs: dict[str, Any]) -> None:
    args[2:4] = [None] * len(args[2:4])
    kwargs.pop("device_ids", None)
    kwargs.pop("output_device", None)
