"""The compiler's description of a NetKet Hilbert space.

Inside the compiler a configuration is a row of *levels*, 0 to `top`; NetKet stores *values*.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from projdsl.errors import EvaluationError, LimitError

if TYPE_CHECKING:
    from netket.hilbert import DiscreteHilbert, HomogeneousHilbert, TensorHilbert
    from netket.hilbert.constraint import DiscreteHilbertConstraint

Array = Any
"""A NumPy or a JAX array: the code that acts on configurations accepts both."""
PerMode = Any
"""A scalar on a homogeneous space, and an array of shape [mode] on a tensor product."""
type SpaceKind = Literal["spin", "fermion", "boson", "qubit", "charge", "tensor"]

MAX_MODES = 20_000
_UNBOUNDED_TOP = 2**16 - 1  # the cutoff assigned to a Fock space without `n_max`
_UNBOUNDED_SAMPLE_TOP = 3  # the highest level that is sampled on such a space


class Block(NamedTuple):
    """The constraint that the levels of the modes `start` to `stop` sum to `total`."""

    start: int
    stop: int
    total: int


@dataclass(frozen=True)
class Space:
    """The modes, local levels and constraints of a Hilbert space.

    Attributes:
        hilbert: The NetKet space.
        kind: The type of the local degree of freedom, or "tensor" for a product of several.
        size: The number of modes.
        top: The highest level of a mode.
        first_value: The value of level 0.
        value_step: The difference between the values of consecutive levels.
        spin_states: The number of spin blocks of a fermion space, and otherwise 1.
        blocks: The fixed sums. On a tensor product they may cover only some of the modes.
        opaque_constraint: Whether the space has a constraint that `blocks` does not describe.
        tensor_factors: The homogeneous factors of a tensor product, and otherwise empty.
    """

    hilbert: "DiscreteHilbert"
    kind: SpaceKind
    size: int
    top: PerMode = field(compare=False)
    first_value: PerMode = field(compare=False)
    value_step: PerMode = field(compare=False)
    spin_states: int
    blocks: tuple[Block, ...]
    opaque_constraint: bool
    tensor_factors: tuple["Space", ...] = ()

    @staticmethod
    def from_hilbert(hilbert: "DiscreteHilbert") -> "Space":
        """Describe a NetKet or neuraLQX Hilbert space.

        Args:
            hilbert: A homogeneous space, or a tensor product of such spaces with equal site counts.

        Returns:
            The description.

        Raises:
            EvaluationError: If `hilbert` has another type.
            LimitError: If it has more than `MAX_MODES` modes.
        """
        import netket as nk

        hilbert = getattr(hilbert, "hilbert_netket", hilbert)
        if not isinstance(hilbert, nk.hilbert.HomogeneousHilbert | nk.hilbert.TensorHilbert):
            raise _make_unsupported_error(f"cannot act on {type(hilbert).__name__}")
        if hilbert.size > MAX_MODES:
            raise LimitError(f"the space has {hilbert.size:,} modes, and the limit is {MAX_MODES:,}")
        if isinstance(hilbert, nk.hilbert.TensorHilbert):
            return _build_tensor_space(hilbert)
        return _build_homogeneous_space(hilbert)

    @property
    def factors(self) -> tuple["Space", ...]:
        """The homogeneous factors. A homogeneous space is its own single factor."""
        return self.tensor_factors or (self,)

    @property
    def factor_slices(self) -> tuple[slice, ...]:
        """The range of modes of each factor."""
        bounds = accumulate((factor.size for factor in self.factors), initial=0)
        return tuple(slice(start, stop) for start, stop in pairwise(bounds))

    @cached_property
    def tops(self) -> np.ndarray:
        """The highest level of each mode, with shape [mode]."""
        return np.full(self.size, self.top, np.int64)

    @property
    def max_top(self) -> int:
        """The highest level of any mode."""
        return int(np.max(self.top))

    @property
    def fermionic(self) -> bool:
        """Whether this is a homogeneous fermion space."""
        return self.kind == "fermion"

    @cached_property
    def fermionic_modes(self) -> np.ndarray:
        """Whether each mode is fermionic, with shape [mode]."""
        return np.concatenate([np.full(factor.size, factor.fermionic) for factor in self.factors])

    @property
    def n_sites(self) -> int:
        """The number of sites, which all spin blocks and tensor factors share."""
        return self.factors[0].size // self.factors[0].spin_states

    @property
    def constrained(self) -> bool:
        """Whether any factor has a constraint."""
        return bool(self.blocks) or self.opaque_constraint

    @property
    def unbounded(self) -> bool:
        """Whether the space is infinite-dimensional."""
        return any(factor.top == _UNBOUNDED_TOP and not factor.blocks for factor in self.factors)

    @property
    def dtype(self) -> np.dtype:
        """The dtype in which NetKet stores configurations."""
        return np.result_type(*(factor.hilbert._local_states.dtype for factor in self.factors))

    @property
    def value_top(self) -> PerMode:
        """The constant c for which flipping a mode maps its value v to c − v."""
        return 2 * self.first_value + self.top * self.value_step

    def to_levels(self, values: Array) -> Array:
        """Convert configurations from NetKet's values to int32 levels."""
        return ((values.astype("float32") - self.first_value) / self.value_step).round().astype("int32")

    def to_values(self, levels: Array) -> Array:
        """Convert configurations from levels to NetKet's values."""
        return self.first_value + self.value_step * levels

    @cached_property
    def vacuum(self) -> np.ndarray | None:
        """The levels of the all-zero configuration, or None if it is not in the space."""
        levels = np.full(self.size, -self.first_value / self.value_step)
        vacuum = levels.astype(np.int32)
        return vacuum if np.array_equal(vacuum, levels) and self.contains(vacuum[None])[0] else None

    def contains(self, levels: Array) -> Array:
        """Test configurations against the local ranges and every constraint.

        Args:
            levels: Configurations with shape [..., mode]. A JAX array may be traced.

        Returns:
            Booleans with shape [...], in the array library of `levels`.
        """
        inside = ((levels >= 0) & (levels <= self.top)).all(axis=-1)
        for start, stop, total in self.blocks:
            inside &= levels[..., start:stop].sum(axis=-1) == total
        for factor, modes in zip(self.factors, self.factor_slices, strict=True):
            if self.opaque_constraint and factor.opaque_constraint:
                satisfied = factor._evaluate_constraint(levels[..., modes])
                inside &= levels.__array_namespace__().asarray(satisfied, dtype=bool)
        return inside

    def _evaluate_constraint(self, levels: Array) -> Array:
        """Call NetKet's constraint on a matrix of valid local values, in NetKet's dtype."""
        import jax

        values = self.to_values(levels.clip(0, self.top)).astype(self.dtype).reshape(-1, self.size)
        # NumPy input must give a concrete result even while an outer function is being traced.
        with jax.ensure_compile_time_eval() if isinstance(levels, np.ndarray) else nullcontext():
            return self.hilbert.constraint(jax.numpy.asarray(values)).reshape(levels.shape[:-1])

    def sample_uniform(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw `count` random configurations of the space, as levels with shape [count, mode]."""
        if self.tensor_factors:
            return np.hstack([factor.sample_uniform(rng, count) for factor in self.tensor_factors])
        if self.opaque_constraint:
            import jax

            key = jax.random.key(rng.integers(2**31))
            return self.to_levels(np.asarray(self.hilbert.random_state(key, count)))
        top = _UNBOUNDED_SAMPLE_TOP if self.unbounded else self.top
        levels = rng.integers(top + 1, size=(count, self.size))
        for start, stop, total in self.blocks:
            capacity = np.full(stop - start, min(self.top, total))
            levels[:, start:stop] = rng.multivariate_hypergeometric(capacity, total, size=count)
        return levels.astype(np.int32)

    def list_configurations(self, max_count: int) -> np.ndarray | None:
        """Enumerate the space.

        Args:
            max_count: The limit on the configuration count before opaque constraints are applied.

        Returns:
            Levels with shape [configuration, mode] in lexicographic order, or None past the limit.
        """
        if self.unbounded:
            return None
        rows = np.zeros((1, 0), np.int32)
        for mode, top in enumerate(self.tops.tolist()):
            low, high = np.zeros(len(rows), int), np.full(len(rows), top)
            for start, stop, total in self.blocks:
                if start <= mode < stop:
                    remainder = total - rows[:, start:].sum(axis=1)
                    low = np.maximum(low, remainder - top * (stop - mode - 1))
                    high = np.minimum(high, remainder)
            counts = np.maximum(high - low + 1, 0)
            if counts.sum() > max_count:
                return None
            level = np.arange(counts.sum()) + np.repeat(low - np.cumsum(counts) + counts, counts)
            rows = np.column_stack([np.repeat(rows, counts, axis=0), level.astype(np.int32)])
        return rows[self.contains(rows)]

    def list_basis_values(self) -> np.ndarray:
        """Return `hilbert.all_states()` as a concrete array, also while an outer function is being traced."""
        import jax

        # NetKet's own method for a tensor product fails under compile-time evaluation.
        with jax.ensure_compile_time_eval():
            bases = [np.asarray(factor.hilbert.all_states()) for factor in self.factors]
        if len(bases) == 1:
            return bases[0]
        indices = np.indices([len(basis) for basis in bases]).reshape(len(bases), -1)
        return np.hstack([basis[rows] for basis, rows in zip(bases, indices, strict=True)])

    def describe_constraint(self) -> str:
        """Format the constraints of the space for an error message."""
        if self.tensor_factors:
            return " and ".join(
                f"{factor.describe_constraint() if factor.constrained else 'no constraint'} in factor {index}"
                for index, factor in enumerate(self.tensor_factors)
            )
        if self.opaque_constraint:
            return f"the constraint {type(self.hilbert.constraint).__name__}"
        totals = [block.total for block in self.blocks]
        if self.kind == "spin" and len(totals) == 1:
            return f"total Sz = {(self.first_value * self.size + self.value_step * totals[0]) / 2:g}"
        if self.fermionic and len(totals) == self.spin_states == 2:
            return f"{totals[1]} up and {totals[0]} down fermions"
        if self.kind in ("fermion", "boson"):
            return f"{' + '.join(map(str, totals))} {self.kind}s"
        return f"the constraint {self.hilbert.constraint}"


def _make_unsupported_error(message: str) -> EvaluationError:
    return EvaluationError(
        message,
        None,
        "The Hilbert space must be a NetKet space with the same local states on every site, such as Spin,",
        "Qubit, Fock or SpinOrbitalFermions, or a tensor product of such spaces with equal site counts.",
    )


def _build_homogeneous_space(hilbert: "HomogeneousHilbert") -> Space:
    import netket as nk

    kinds: dict[type, SpaceKind] = {
        nk.hilbert.Spin: "spin",
        nk.hilbert.SpinOrbitalFermions: "fermion",
        nk.hilbert.Fock: "boson",
        nk.hilbert.Qubit: "qubit",
    }
    kind: SpaceKind = next((name for cls, name in kinds.items() if isinstance(hilbert, cls)), "charge")
    values = [0, 1] if kind == "boson" else [np.asarray(value).item() for value in hilbert.local_states]
    first, step = values[0], (values[1] - values[0] if len(values) > 1 else 1)
    sums, opaque = _extract_fixed_sums(hilbert.constraint, hilbert.size)
    blocks = tuple(
        Block(start, stop, round((total - first * (stop - start)) / step)) for start, stop, total in sums
    )
    top = min(hilbert.local_size - 1, _UNBOUNDED_TOP)
    spin_states = hilbert.n_spin_subsectors if kind == "fermion" else 1
    return Space(hilbert, kind, hilbert.size, top, first, step, spin_states, blocks, opaque)


def _build_tensor_space(hilbert: "TensorHilbert") -> Space:
    factors = tuple(map(Space.from_hilbert, hilbert.subspaces))
    site_counts = [factor.n_sites for factor in factors]
    if len(set(site_counts)) > 1:
        raise _make_unsupported_error(f"the factors of {hilbert} have unequal site counts {site_counts}")
    sizes = [factor.size for factor in factors]
    blocks = tuple(
        Block(offset + start, offset + stop, total)
        for factor, offset in zip(factors, accumulate(sizes, initial=0), strict=False)
        for start, stop, total in factor.blocks
    )
    return Space(
        hilbert=hilbert,
        kind="tensor",
        size=hilbert.size,
        top=np.repeat([factor.top for factor in factors], sizes),
        first_value=np.repeat([factor.first_value for factor in factors], sizes),
        value_step=np.repeat([factor.value_step for factor in factors], sizes),
        spin_states=1,
        blocks=blocks,
        opaque_constraint=any(factor.opaque_constraint for factor in factors),
        tensor_factors=factors,
    )


def _extract_fixed_sums(
    constraint: "DiscreteHilbertConstraint | None", size: int
) -> tuple[list[tuple[int, int, float]], bool]:
    """Return each (start, stop, sum of values) that `constraint` fixes, and whether it has other terms."""
    from netket.hilbert import constraint as constraints

    if constraint is None:
        return [], False
    if isinstance(constraint, constraints.SumConstraint):
        return [(0, size, constraint.sum_value)], False
    if isinstance(constraint, constraints.SumOnPartitionConstraint):
        bounds = np.cumsum([0, *constraint.sizes]).tolist()
        return list(zip(bounds, bounds[1:], constraint.sum_values, strict=False)), False
    if isinstance(constraint, constraints.ExtraConstraint):
        return _extract_fixed_sums(constraint.base_constraint, size)[0], True
    return [], True
