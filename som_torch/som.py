"""The self-organizing map as a module."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker
from tqdm.auto import tqdm

from som_torch import analysis, encodings, fitting, functional, kernels
from som_torch.checks import (
    all_finite,
    check_count,
    check_finite,
    check_number,
    check_option,
    check_pair,
)
from som_torch.distributed import active_group, all_gather, all_sum, from_first
from som_torch.grid import Grid
from som_torch.inputs import as_rows, as_sample_weight, as_tensor, column_names
from som_torch.kernels.reference import BLOCK_VALUES, NoWinner, widest
from som_torch.neighborhood import NEIGHBORHOODS, ONLINE_ONLY
from som_torch.precision import FullPrecision
from som_torch.schedule import Schedule, Span, rates_at
from som_torch.source import Source
from som_torch.starts import starting_weights

_TRACKER = ModuleTracker()


def _shaped_like(x: Tensor, result: Tensor) -> Tensor:
    """A result for each row, with the leading axes of `x`."""
    return result if x.dim() == 2 else result.reshape(x.shape[:-1] + result.shape[1:])


class SOM(FullPrecision):
    """A self-organizing map on any `Grid`; `SOM1d` and `SOM2d` construct the usual ones.

    Like batch normalization, it learns without gradients: in training mode `forward` computes its
    output and then takes one `update` step, unless `frozen` is set.

    Args:
        in_features: The length of an input row.
        grid: Where the units sit.
        output: What `forward` returns for ``(..., in_features)``. ``"winner"``: ``(...)`` unit
            indices. ``"prototype"``: the winners' weights, with a straight-through gradient.
            ``"distance"``: ``(..., units)`` distances d. ``"soft"``:
            ``softmax(-d^2 / temperature)``. ``"triangle"``: ``relu(mean(d) - d)``.
            ``"threshold"``: ``relu(x.w - threshold)`` and then ``relu(-x.w - threshold)``,
            ``(..., 2 * units)``, where a cosine map scales w to unit length.
        distance: ``"euclidean"``, ``"cosine"``, ``"manhattan"`` or ``"chebyshev"``.
        neighborhood: ``"gaussian"``, ``"bubble"``, ``"triangle"`` or ``"mexican_hat"``. The last
            learns only through ``fit(rule="online")``.
        missing: ``"error"``, or ``"mask"`` to leave NaN values out of distances and updates.
        schedule: The rates of `forward` and `update`. By default, lr falls from 0.5 to 0.01 and
            sigma as in `fit`, over 1,000 updates, and both stay there.
        temperature: See `output`.
        threshold: See `output`.
        sync: Whether `forward` and `update` learn from all processes of `torch.distributed`.
        process_group: The processes to learn from; all by default.

    Attributes:
        weight: The ``(units, in_features)`` prototypes, at first uniform in 0 to 1. They stay
            float32 in a half-precision model, where small updates would round to nothing.
        steps: The position in `schedule`.
        frozen: Stops `forward` from learning. `fit` sets it.
        history: The mean distance from a row to its winner during each epoch of the last `fit`.
    """

    weight: Tensor
    steps: Tensor

    def __init__(
        self,
        in_features: int,
        grid: Grid,
        *,
        output: str = "winner",
        distance: str = "euclidean",
        neighborhood: str = "gaussian",
        missing: str = "error",
        schedule: Schedule | None = None,
        temperature: float = 1.0,
        threshold: float = 0.25,
        sync: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__()
        check_option("output", output, encodings.OUTPUTS)
        check_option("distance", distance, functional.DISTANCES)
        check_option("neighborhood", neighborhood, NEIGHBORHOODS)
        check_option("missing", missing, ("error", "mask"))
        if missing == "mask" and distance == "cosine":
            raise ValueError(
                "missing='mask' cannot serve distance='cosine', which needs whole rows"
            )
        if schedule is None:
            schedule = Schedule.geometric(
                1000, (0.5, 0.01), fitting.default_sigma(grid, neighborhood)
            )
        elif not isinstance(schedule, Schedule):
            raise TypeError(f"schedule must be a Schedule, got {schedule!r}")
        self.in_features = check_count("in_features", in_features)
        self.grid, self.schedule = grid, schedule
        self.output, self.distance = output, distance
        self.neighborhood, self.missing = neighborhood, missing
        self.temperature = check_number("temperature", temperature, positive=True)
        self.threshold = check_number("threshold", threshold)
        self.sync, self.process_group = sync, process_group
        self.frozen = False
        self.history: list[float] = []
        self._columns: list[Any] | None = None
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self.register_buffer("weight", torch.rand(grid.units, in_features, dtype=dtype))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    @property
    def units(self) -> int:
        """The number of units."""
        return self.grid.units

    @property
    def positions(self) -> Tensor:
        """``(units, 1 or 2)`` grid coordinates; the closest neighbors are 1 apart."""
        positions = self.grid.positions(self.weight.device)
        return positions[:, -len(self.grid.shape) :].to(self.weight.dtype)

    @property
    def learning(self) -> bool:
        """Whether `forward` updates the map."""
        return self.training and not self.frozen

    @property
    def _metric(self) -> functional.Distance:
        metric = functional.DISTANCES[self.distance]
        return functional.Distance(metric.p, masked=True) if self.missing == "mask" else metric

    @property
    def _code_parameter(self) -> float:
        return self.threshold if self.output == "threshold" else self.temperature

    def _steady_weight(self) -> Tensor:
        """Compiled code may put off reading `weight` itself until the update has moved it."""
        moves = self.learning and torch.compiler.is_compiling()
        return kernels.snapshot(self.weight.detach()) if moves else self.weight

    def forward(self, x: Tensor) -> Tensor:
        """The chosen `output`. A non-finite row gives NaN (winner -1) and teaches nothing."""
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        result, totals = self._respond(x)
        if totals is not None:
            self._absorb(totals)
        return result

    def _respond(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the totals to learn from if the map is learning."""
        rows, weight, metric = self._rows(x), self.weight, self._metric
        totals = None
        if self.learning and not torch.compiler.is_compiling() and _TRACKER.is_bw:
            raise RuntimeError(
                "activation checkpointing ran a learning map again, with the weights that it has "
                "since updated; keep the map outside the checkpointed part, or freeze it and call "
                "update after backward"
            )
        if self.learning or self.output in ("winner", "prototype"):
            result = winners = functional.nearest(rows, weight, metric, measured=False)[0]
            if self.learning:
                totals = functional.unit_totals(rows, winners, None, self.units, metric.masked)
        if self.output == "prototype":
            result = encodings.prototypes(rows, self._steady_weight(), winners)
        elif self.output != "winner":
            weight = self._steady_weight()
            result = encodings.codes(self.output, rows, weight, metric, self._code_parameter)
        return _shaped_like(x, result), totals

    def _absorb(self, totals: Tensor, rates: Tensor | None = None) -> None:
        self._check_rule("minibatch")
        totals = all_sum(totals, active_group(self.sync, self.process_group))
        steps, profile = self.steps, NEIGHBORHOODS[self.neighborhood]
        rates = rates_at(self.schedule, steps) if rates is None else rates
        steps.add_(functional.pull(self.weight, totals, rates, self.grid, profile))

    def _check_rule(self, rule: str) -> None:
        check_option("rule", rule, fitting.RULES)
        if self.neighborhood in ONLINE_ONLY and rule != "online":
            raise ValueError(
                f"the {self.neighborhood} neighborhood goes negative, so it cannot serve the "
                f"{rule} rule; train it with fit(rule='online') and use it frozen or in eval mode"
            )

    def _check_device(self, x: Tensor) -> None:
        if x.device != self.weight.device:
            raise ValueError(
                f"the input is on device {x.device} and the map on {self.weight.device}; "
                "move one of them with .to()"
            )

    def _placed(self, x: Any) -> Tensor:
        """Arrays move to the map's device; tensors must be there."""
        if isinstance(x, Tensor):
            tensor = as_tensor(x)
        elif self._columns and column_names(x) not in (None, self._columns):
            raise ValueError(
                f"the map was fitted on columns {self._columns}, got {column_names(x)}"
            )
        else:
            tensor = as_tensor(x).to(self.weight.device)
        self._check_device(tensor)
        return tensor

    def _rows(self, x: Any, needs_rows: bool = False) -> Tensor:
        rows = as_rows(self._placed(x), self.in_features)
        if needs_rows and not len(rows):
            raise ValueError("x is empty: it has 0 rows")
        return rows

    def _ranks(self, rows: Tensor, k: int) -> Tensor:
        """`functional.ranks`, in blocks."""
        try:
            if rows.numel() <= BLOCK_VALUES:  # splitting takes longer than a small search
                return functional.ranks(rows, self.weight, self._metric, k)
            parts = rows.split(functional.search_rows(self.weight))
            found = [functional.ranks(part, self.weight, self._metric, k) for part in parts]
            return torch.cat([part.view(k, -1) for part in found], 1).flatten()
        except NoWinner:
            pass
        self._refuse(rows)

    def _gaps(self, rows: Tensor) -> Tensor:
        """Each row's distance from its winner."""
        parts = rows.split(functional.search_rows(self.weight))
        found = [functional.nearest(part, self.weight, self._metric) for part in parts]
        winners, gaps = found[0] if len(found) == 1 else map(torch.cat, zip(*found, strict=True))
        if len(winners) and winners.min().item() < 0:
            self._refuse(rows)
        return gaps

    def _refuse(self, rows: Tensor) -> NoReturn:
        """Name a row that has no winner."""
        check_finite("x", rows, allow_nan=self._metric.masked)
        empty = rows.isnan().all(1).nonzero()[0].item()
        raise ValueError(f"row {empty} of x has only NaN values")

    def winners(self, x: Any) -> Tensor:
        """``(..., in_features)`` to the ``(...)`` indices of the nearest units. Never learns."""
        x = self._placed(x)
        return _shaped_like(x, self._ranks(as_rows(x, self.in_features), 1))

    def update(
        self,
        x: Any,
        lr: float | None = None,
        sigma: float | None = None,
        sample_weight: Any = None,
    ) -> None:
        """One mini-batch step, also on a frozen map; `lr` and `sigma` default to the schedule's.

        With per-unit sums S, counts n and neighborhood matrix H, the step is
        ``w += (H @ S - (H @ n) * w) / max(H @ n, 1 / lr)``. For one row that is Kohonen's rule,
        with ``lr=math.inf`` it is the batch map, and it never overshoots.
        """
        rates = rates_at(self.schedule, self.steps).clone()
        if lr is not None:
            rates[0].fill_(lr if lr == math.inf else check_number("lr", lr))
        if sigma is not None:
            rates[1].fill_(check_number("sigma", sigma))
        rows = self._rows(x)
        winners = self._ranks(rows, 1)
        weights = as_sample_weight(sample_weight, len(rows))
        weights = None if weights is None else weights.to(widest(rows.device)).to(rows.device)
        totals = functional.unit_totals(rows, winners, weights, self.units, self._metric.masked)
        self._absorb(totals, rates)

    @torch.no_grad()
    def fit(
        self,
        x: Any,
        *,
        rule: str | None = None,
        epochs: int | None = None,
        sigma: Span | None = None,
        lr: Span | None = None,
        schedule: Schedule | None = None,
        batch_size: int = 256,
        init: Any = "pca",
        shuffle: bool = True,
        sample_weight: Any = None,
        generator: torch.Generator | None = None,
        freeze: bool = True,
        progress: bool = False,
        sync: bool = False,
    ) -> Self:
        """Train on `x` and return the map. If this raises, the map is as it was.

        Args:
            x: A tensor, array (also memory-mapped) or DataFrame of ``(..., in_features)``, or a
                DataLoader or other re-iterable of such batches or of ``(inputs, ...)`` tuples.
                It goes to the map's device in blocks.
            rule: ``"batch"`` (one update an epoch; the default), ``"minibatch"`` or ``"online"``
                (one a row, in float64; the default for a Mexican hat).
            epochs: Passes over `x`; with 0, only `init` is applied. By default, enough for 1,000
                mini-batches or 500 online steps a unit, and for the batch rule 30: 20 in which
                sigma falls to 0.7 of its last value, and 10 at that last value.
            sigma: ``(first, last)``, falling geometrically; by default from half the long side
                (a quarter, if it wraps) to 0.7, or to 1.4 for a bubble or triangle.
            lr: Likewise; by default from 0.5 to 0.005 (mini-batch) or 0.01 (online).
            schedule: The rates and the number of updates, in place of the three above.
            batch_size: Rows in a mini-batch on this process. A stream keeps its own batches.
            init: ``"pca"``, ``"sample"``, ``"uniform"`` (over the data's range), the starting
                weights themselves, or None for the present ones.
            shuffle: Whether each epoch has a new order. A stream keeps its own.
            sample_weight: One value of at least 0 for each row; 2 counts as two rows at once.
            generator: The source of random draws, in place of torch's global one.
            freeze: Whether to leave the map frozen, so that later inputs cannot alter it.
            progress: Whether to show a progress bar.
            sync: Whether `x` is this process's shard, and all processes fit one map together.
        """
        rule = rule or ("online" if self.neighborhood in ONLINE_ONLY else "batch")
        self._check_rule(rule)
        check_count("batch_size", batch_size)
        group = active_group(sync, self.process_group)
        if group is not None and rule == "online":
            raise ValueError("the online rule is sequential, so it cannot be shared with sync=True")

        source = Source(x, sample_weight, self.weight, self._metric.masked, max(1024, self.units))
        sample = source.shared_sample(group)
        if not len(sample.rows):
            cause = "every sample_weight is zero" if source.count else "it has 0 rows"
            raise ValueError(f"the training set is empty: {cause}")
        batches = -(-source.count // batch_size) if source.stream is None else source.batch_count
        per_epoch = {"batch": 1, "minibatch": batches, "online": source.count}[rule]
        per_epoch = max(all_gather(per_epoch, group))
        schedule, steps = fitting.plan(
            rule, self.grid, self.neighborhood, per_epoch, epochs, lr, sigma, schedule
        )
        weight = from_first(
            starting_weights(init, sample, self.weight, self.grid, generator), group
        )

        profile = NEIGHBORHOODS[self.neighborhood]
        job = fitting.Fit(
            source,
            self.grid,
            profile,
            self._metric,
            schedule,
            steps,
            per_epoch,
            batch_size,
            shuffle,
            generator,
            group,
        )
        passes = getattr(job, rule)(weight)
        if progress:
            passes = tqdm(passes, "Fitting the map", -(-steps // per_epoch), unit="epoch")
        errors = []
        for weight, error in passes:  # noqa: B007
            errors.append(error)
        weight = weight.to(self.weight.dtype)
        if not all_finite(weight):
            raise ValueError(f"training left the range of {weight.dtype}; scale x or lower lr")

        self.weight.copy_(weight)
        # Learning that goes on from here must refine this map, not order it anew.
        self.steps.fill_(self.schedule.steps)
        self.history = fitting.mean_errors(errors, weight.device, group)
        self.frozen, self._columns = freeze, column_names(x)
        return self

    def commitment_loss(self, x: Tensor) -> Tensor:
        """The mean squared difference between `x` and its prototypes, differentiable in `x`."""
        rows, metric = self._rows(x), self._metric
        winners = functional.nearest(rows, self.weight, metric, measured=False)[0]
        chosen = self._steady_weight().detach()[winners]
        if not metric.masked:
            return (rows - chosen).square().mean()
        return (torch.where(rows.isnan(), chosen, rows) - chosen).square().sum() / (
            rows == rows
        ).sum()

    def quantization_error(self, x: Any) -> Tensor:
        """The mean distance from a row to its winner."""
        return self._gaps(self._rows(x, needs_rows=True)).mean().to(self.weight.dtype)

    def topographic_error(self, x: Any) -> Tensor:
        """The share of rows whose two nearest units do not touch, not even by a corner."""
        best = self.top_k(self._rows(x, needs_rows=True), min(2, self.units))
        return (~self.grid.adjacent(best[:, 0], best[:, -1])).to(self.weight.dtype).mean()

    def top_k(self, x: Any, k: int) -> Tensor:
        """``(..., k)``: the indices of the k nearest units, the winner first."""
        if check_count("k", k) > self.units:
            raise ValueError(f"k must be at most the {self.units} units, got {k}")
        x = self._placed(x)
        ranks = self._ranks(as_rows(x, self.in_features), k)
        return _shaped_like(x, ranks.view(k, len(ranks) // k).T.contiguous())

    def u_matrix(self) -> Tensor:
        """In the grid's shape, each unit's mean distance to the units that it touches."""
        return analysis.u_matrix(self.weight, self.grid, self._metric)

    def hits(self, x: Any) -> Tensor:
        """In the grid's shape, how many rows each unit wins."""
        return self.winners(x).flatten().bincount(minlength=self.units).view(self.grid.shape)

    def impute(self, x: Any) -> Tensor:
        """A copy of `x` with each NaN taken from the row's winner. Needs ``missing="mask"``."""
        if self.missing != "mask":
            raise ValueError(f"impute needs a map with missing='mask', got {self.missing!r}")
        x = self._placed(x)
        return torch.where(x.isnan(), self.weight[self.winners(x)].to(x.dtype), x)

    def label_units(self, x: Any, y: Any) -> Any:
        """``(units,)``: the commonest `y` among each unit's rows, for `classify`.

        A unit that wins no row takes the label of the nearest prototype that does. Numbers come
        back as a tensor, other labels as an array.
        """
        winners = self.winners(self._rows(x, needs_rows=True))
        return analysis.majority_labels(winners, y, self.weight, self._metric)

    def cluster(self, clusters: int, x: Any = None, method: str = "kmeans") -> Tensor:
        """``(units,)``: a cluster for each unit; `classify` turns it into labels for rows.

        ``"kmeans"`` weighs units by their hits on `x`, if given, so that units which only bridge
        clusters have no say. ``"ward"`` merges touching units into connected regions.
        """
        hits = None if x is None else self.hits(x).flatten()
        return analysis.clusters(self.weight, self.grid, self._metric, clusters, hits, method)

    def classify(self, x: Any, unit_labels: Any) -> Any:
        """The label of each row's winner, given labels from `label_units` or `cluster`."""
        if len(unit_labels) != self.units:
            raise ValueError(f"unit_labels must have {self.units} entries, got {len(unit_labels)}")
        winners = self.winners(x)
        return unit_labels[winners if isinstance(unit_labels, Tensor) else winners.cpu().numpy()]

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.frozen)

    def set_extra_state(self, state: Tensor) -> None:
        self.frozen = bool(state)

    def extra_repr(self) -> str:
        size = f"units={self.units}" if len(self.grid.shape) == 1 else f"shape={self.grid.shape}"
        flags = "".join(f", {f}=True" for f in ("hexagonal", "periodic") if getattr(self.grid, f))
        return (
            f"in_features={self.in_features}, {size}{flags}, output={self.output!r}, "
            f"distance={self.distance!r}, frozen={self.frozen}"
        )


class SOM1d(SOM):
    """A chain of `units`, or with `periodic` a ring. Other options and all methods are `SOM`'s.

    >>> som = SOM1d(in_features=1, units=8).fit(torch.linspace(0, 1, 100)[:, None])
    >>> som(torch.tensor([[0.0], [1.0]])).tolist()
    [0, 7]
    """

    def __init__(
        self, in_features: int, units: int, *, periodic: bool = False, **options: Any
    ) -> None:
        grid = Grid((check_count("units", units),), periodic=periodic)
        super().__init__(in_features, grid, **options)


class SOM2d(SOM):
    """A sheet of ``shape = (rows, cols)`` units, or with `periodic` a torus.

    Unit ``row * cols + col`` touches eight others, or six if `hexagonal`. Other options and all
    methods are `SOM`'s.

    >>> SOM2d(in_features=3, shape=(4, 6), hexagonal=True).fit(torch.rand(500, 3)).u_matrix().shape
    torch.Size([4, 6])
    """

    def __init__(
        self,
        in_features: int,
        shape: int | Sequence[int],
        *,
        hexagonal: bool = False,
        periodic: bool = False,
        **options: Any,
    ) -> None:
        grid = Grid(check_pair("shape", shape), hexagonal, periodic)
        super().__init__(in_features, grid, **options)
