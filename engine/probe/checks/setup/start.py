"""Records what training starts from, so that two runs can be compared: the versions and torch's
settings, and each model's layers and a fingerprint of its weights."""

import functools
import itertools
import platform
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Module

from ....records.setup import Environment, ModelStart, Setting, StartingWeight
from ...compat import modules
from ...script import naming
from ...tensors.norms import Norms
from ...tensors.patterns import Waves, pattern
from ...tensors.precision import product_format
from ...tensors.readable import floating, local, plain
from ...training.check import Check
from ...training.context import Context
from ...training.events import LiveBackward
from .settings import as_text

MAX_LOOKS = 16  # in a GAN or a sweep, every backward may reach other weights than the last
MAX_MODELS = 16
MAX_ITEMS = 5_000  # weights of one model, and layers
MAX_LAYER_SETTINGS = 24
LIBRARIES = (
    *("numpy", "torchvision", "transformers", "accelerate", "datasets", "peft", "diffusers"),
    *("timm", "lightning", "pytorch_lightning", "deepspeed"),
)


class StartCheck(Check):
    name = "starting weights"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looks = 0
        self._told: set[int] = set()  # the ids of models

    def backward_began(self, backward: LiveBackward) -> None:
        facts, is_first = backward.facts, not self._looks
        self._looks += 1
        self.context.rest(sys.maxsize)
        if self._looks < MAX_LOOKS:
            self.context.wake_on_news()
        trained = set(map(id, backward.tensors))
        for root, label in self._models(backward):
            if id(root) not in self._told and len(self._told) < MAX_MODELS:
                self._told.add(id(root))
                self._tell(label, _weights_of(root), trained, _layers_of(root))
        if is_first:
            self.context.emit(Environment(settings=_environment(backward.tensors)))
            pairs = zip(facts.params, backward.tensors, strict=False)
            bare = [(p.name, t) for p, t in pairs if p.tracks and not (p.model or p.is_flat)]
            self._tell("", bare, trained, [])

    def model_deleted(self, model: Module) -> None:
        self._told.discard(id(model))

    def _models(self, backward: LiveBackward) -> Iterator[tuple[Module, str]]:
        """Those that are trained, and then those that were only called, such as a teacher."""
        called = self.loop.called_models
        known = [
            *(param.model for param in backward.facts.params),
            *map(self.loop.model_of, called),
        ]
        for model in dict.fromkeys(known):
            if model and (root := model.root()) is not None:
                yield root, model.label
        yield from ((m, naming.class_name(m)) for m in called if not self.loop.model_of(m))

    def _tell(
        self,
        label: str,
        named: Iterable[tuple[str, Tensor]],
        trained: set[int],
        layers: list[Setting],
    ) -> None:
        waves, tensors, weights = Waves(), [], []
        for name, whole in itertools.islice(named, MAX_ITEMS):
            if (tensor := floating(plain(local(whole)))) is None:
                continue
            param = self.loop.find(whole)
            weight = functools.partial(
                StartingWeight,
                name=name,
                shape=list(tensor.shape),
                is_trained=id(whole) in trained,
                is_shard=bool(param and param.info and param.info.shard_ranks),
            )
            products: list[float] = []
            self.context.read_numbers(waves.products(tensor), products.extend)
            tensors.append(tensor)
            weights.append((weight, products))
        step = self.loop.step

        def arrived(norms: Norms) -> None:
            pairs = zip(weights, norms, strict=True)
            read = [make(norm=norm, pattern=pattern(sums, norm)) for (make, sums), norm in pairs]
            self.context.emit(ModelStart(step=step, model=label, weights=read, layers=layers))

        if tensors:
            self.context.read_norms(tensors, arrived)


def _parts_of(root: Module) -> list[tuple[str, Module]]:
    """In the order of `modules()`, which holds when layers are renamed or wrapped."""
    order = {id(module): at for at, module in enumerate(Module.modules(root))}
    return sorted(naming.submodules(root), key=lambda part: order.get(id(part[1]), len(order)))


def _weights_of(root: Module) -> Iterator[tuple[str, Tensor]]:
    """Buffers are left out, since the first forward has changed some of them by now."""
    for path, module in _parts_of(root):
        for name, tensor in modules.parameters(module).items():
            if tensor is not None:
                yield naming.join(path, name), tensor


def _layers_of(root: Module) -> list[Setting]:
    """Each as its class and its plain attributes, such as "Dropout training=True p=0.1"."""
    layers = []
    for path, module in _parts_of(root)[:MAX_ITEMS]:
        is_torchs = str(type(module).__module__).startswith("torch.")  # other text may be private
        words = [
            f"{name}={text.replace(' ', '')}"
            for name, value in list(vars(module).items())
            if name[:1] != "_"
            and (is_torchs or type(value) is not str)
            and (text := as_text(value))
        ]
        value = " ".join([type(module).__name__, *words[:MAX_LAYER_SETTINGS]])
        layers.append(Setting(name=path, value=value))
    return layers


def _environment(weights: list[Tensor]) -> list[Setting]:
    loaded = {name: vars(module) for name in LIBRARIES if (module := sys.modules.get(name))}
    settings = {
        "Python": platform.python_version(),
        **{name: held.get("__version__") for name, held in loaded.items()},
        "torch's seed": torch.initial_seed(),
        "threads": torch.get_num_threads(),
        "float32 products": product_format(t.device for t in weights) or "float32",
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
    }
    if weights and weights[0].is_cuda:
        settings["GPU"] = torch.cuda.get_device_name(weights[0].device)
    return [Setting(name=n, value=text) for n, v in settings.items() if (text := as_text(v))]
