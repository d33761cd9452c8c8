"""The one dispatch point: each operation is a ``torch.library`` op that picks its back end.

`reference` specifies the operations in plain torch; `cpu` (numba) and `cuda` (Triton) hold
functions of the same names and signatures. None of them validates its input.
"""

import contextlib
import contextvars
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from som_torch.checks import check_option
from som_torch.kernels import reference

BACKENDS = ("reference", "cpu", "cuda")

_CPU = torch.device("cpu")
_forced: contextvars.ContextVar[str | None] = contextvars.ContextVar("backend", default=None)
# `custom_op` would import all of dynamo on its first call; a Library does not.
_library = torch.library.Library("som_torch", "DEF")


@contextlib.contextmanager
def force_backend(name: str) -> Iterator[None]:
    """Run on the ``"reference"``, ``"cpu"`` or ``"cuda"`` back end, or raise if it cannot serve."""
    check_option("backend", name, BACKENDS)
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def pick_backend(device: torch.device) -> ModuleType:
    """The forced back end, else the device's own, else the reference with one warning."""
    forced = _forced.get()
    backend = _load(forced, device)
    if isinstance(backend, ModuleType):
        return backend
    if forced:
        raise RuntimeError(f"the {forced} back end cannot serve {device}: {backend}")
    warn_slow_path(f"the plain torch reference serves {device}, because {backend}")
    return reference


@functools.cache
def warn_slow_path(reason: str) -> None:
    """Warn once for each reason."""
    warnings.warn(f"som_torch takes a slower path: {reason}", RuntimeWarning, stacklevel=2)


@functools.cache
def _load(forced: str | None, device: torch.device) -> ModuleType | str:
    """The back end, or the reason why it cannot serve."""
    name = forced or device.type
    if name not in BACKENDS:
        return "there are no kernels for this device"
    try:
        backend = importlib.import_module(f"{__name__}.{name}")
    except ImportError as error:
        return f"its kernels do not import ({error})"
    return backend.obstacle(device) or backend


def is_plain(x: Tensor) -> bool:
    """Whether `x` is an ordinary CPU tensor that nothing traces, so that shortcuts are safe."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or not x.is_cpu
        or torch.overrides.has_torch_function_unary(x)
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _operation(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define an op from its schema and the decorated function, which gives its output shapes."""
    name = schema.partition("(")[0]

    def run(first: Tensor, *rest: Any) -> Any:
        # Autocast stays on inside an op, and bfloat16 products would change winners.
        with torch.autocast(first.device.type, enabled=False):
            return getattr(pick_backend(first.device), name)(first, *rest)

    def define(fake: Callable[..., Any]) -> Callable[..., Any]:
        _library.define(schema)
        _library.impl(name, run, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"som_torch::{name}", fake, lib=_library)
        operation = getattr(torch.ops.som_torch, name).default

        @functools.cache
        def on_cpu(forced: str | None) -> Any:
            return getattr(pick_backend(_CPU), name)

        def call(first: Tensor, *rest: Any) -> Any:
            # The way through torch's dispatcher takes longer than a small search.
            if is_plain(first) and not torch.is_autocast_enabled("cpu"):
                return on_cpu(_forced.get())(first, *rest)
            return operation(first, *rest)

        return call

    return define


# A copy that compilers cannot see through, so that they save it and do not make it again.
_library.define("snapshot(Tensor x) -> Tensor")
_library.impl("snapshot", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("som_torch::snapshot", lambda x: torch.empty_like(x), lib=_library)
snapshot = torch.ops.som_torch.snapshot.default


@_operation(
    "nearest(Tensor x, Tensor weight, float p, bool masked, bool measured) -> (Tensor, Tensor)"
)
def nearest(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], dtype=torch.int64), x.new_empty(x.shape[0] if rest[-1] else 0)


@_operation("distances(Tensor x, Tensor weight, float p, bool masked) -> Tensor")
def distances(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


@_operation("ranks(Tensor x, Tensor weight, float p, bool masked, int k) -> Tensor")
def ranks(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(rest[-1] * x.shape[0], dtype=torch.int64)


@_operation("directions(Tensor x) -> Tensor")
def directions(x: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[1] + 1), dtype=reference.widest(x.device))


@_operation(
    "unit_totals(Tensor x, Tensor winners, Tensor? sample_weight, int units, bool masked=False)"
    " -> Tensor"
)
def unit_totals(
    x: Tensor, _winners: Tensor, _weights: Any, units: int, masked: bool = False
) -> Tensor:
    width = x.shape[1] + (x.shape[1] if masked else 1)
    return x.new_empty((units, width), dtype=reference.widest(x.device))


@_operation(
    "pull(Tensor(a!) weight, Tensor totals, Tensor rates, Tensor rows, Tensor cols,"
    " Tensor sites, float[] period, float[] profile) -> Tensor"
)
def pull(weight: Tensor, *_: Any) -> Tensor:
    return weight.new_empty((), dtype=torch.int64)


@_operation(
    "scan(Tensor weight, Tensor samples, Tensor lr, Tensor sigma, Tensor positions, float[] period,"
    " float[] profile, float p, bool masked, bool angular, Tensor? order)"
    " -> (Tensor, Tensor, Tensor)"
)
def scan(weight: Tensor, samples: Tensor, lr: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    steps = samples.shape[0], lr.shape[0]
    winners = samples.new_empty(steps, dtype=torch.int64)
    return weight.new_empty(weight.shape), winners, weight.new_empty(steps)


_PATCHES = "Tensor images, Tensor row_cells, Tensor col_cells, int side, Tensor weight"
_WINDOW = "int[] size, int[] stride, float[] norm, Tensor center, Tensor? projection"


@_operation(f"patch_counts({_PATCHES}, {_WINDOW}) -> Tensor")
def patch_counts(
    images: Tensor, _rows: Tensor, _cols: Tensor, side: int, weight: Tensor, *_: Any
) -> Tensor:
    return images.new_empty((images.shape[0], side * side, weight.shape[0] + 1))


@_operation(
    f"patch_codes({_PATCHES}, {_WINDOW}, str encoding, float parameter, bool maximum) -> Tensor"
)
def patch_codes(
    images: Tensor, _rows: Tensor, _cols: Tensor, side: int, weight: Tensor, *rest: Any
) -> Tensor:
    signs = 2 if rest[-3] == "threshold" else 1
    return images.new_empty((images.shape[0], side * side, signs * weight.shape[0]))


@_operation("project(Tensor x, Tensor vectors) -> Tensor")
def project(x: Tensor, vectors: Tensor) -> Tensor:
    return vectors.new_empty((vectors.shape[0], x.shape[0]))


@_operation("combine(Tensor x, Tensor coefficients) -> Tensor")
def combine(x: Tensor, coefficients: Tensor) -> Tensor:
    return coefficients.new_empty((coefficients.shape[0], x.shape[1]))
