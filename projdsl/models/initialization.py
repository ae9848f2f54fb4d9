"""Initial variables: random ones, mean-field orbitals, or the parameters of a smaller model."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from netket.hilbert import DiscreteHilbert
from netket.operator import DiscreteOperator

from projdsl.models.fermion_model import FermionModel
from projdsl.models.mean_field import hartree_fock
from projdsl.models.pair_embedding import build_pair_matrix
from projdsl.models.pfaffian import JastrowPfaffian
from projdsl.models.slater import DeterminantModel, JastrowSlater
from projdsl.nn.probes import convert_to_inputs
from projdsl.nn.variables import Variables
from projdsl.symmetry.space import Space

type _FlatParameters = dict[tuple[str, ...], np.ndarray]

_NEW_UNIT_SCALE = 0.1  # of an RBM's added hidden units, relative to their random initialization
_MIN_PERTURBATION_SCALE = 0.1  # lets parameter arrays that are zero receive noise too
_SPIN_MIXING_SCALE = 0.3  # of the off-diagonal block of a full determinant, relative to the orbitals


def initialize_variables(model: nn.Module, hilbert: DiscreteHilbert, seed: int) -> Variables:
    """Create random variables.

    Args:
        model: The model to initialize.
        hilbert: The Hilbert space of its inputs.
        seed: The seed of the key.

    Returns:
        The result of `model.init` on one configuration.
    """
    key = jax.random.key(seed, impl="rbg")  # compiles three times faster than the default
    space = Space.from_hilbert(hilbert)
    return _initialize_with_key(
        model, key, convert_to_inputs(space, space.sample_uniform(np.random.default_rng(0), 1))
    )


# This program runs once, so optimizing it costs more time than it saves.
@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def _initialize_with_key(model: nn.Module, key: jax.Array, x: np.ndarray) -> Variables:
    return model.init(key, x)


def mean_field_start(model: FermionModel, hamiltonian: DiscreteOperator, *, seed: int = 0) -> Variables:
    """Create variables at which a determinant or Pfaffian model is the Slater state of `hartree_fock`.

    Args:
        model: The model to initialize.
        hamiltonian: An operator on `model.hilbert`.
        seed: The seed of the Hartree-Fock search and of the hidden layers.

    Returns:
        The variables, with a Jastrow factor of 1 and no backflow.
    """
    orbitals = hartree_fock(hamiltonian, seed=seed)[..., : max(model.counts)]
    return embed_slater_state(model, orbitals, np.zeros((model.hilbert.size,) * 2), seed)


def embed_slater_state(
    model: FermionModel, orbitals: np.ndarray, jastrow: np.ndarray, seed: int
) -> Variables:
    """Create variables at which `model` is a Jastrow-Slater state.

    Args:
        model: The model to initialize.
        orbitals: Orthonormal orbitals `[spin, site, orbital]`, as many as the larger particle number.
        jastrow: The matrix v of the Jastrow factor.
        seed: The seed of the hidden layers.

    Returns:
        The variables, without backflow.
    """
    # The entries get order one, like the corrections that the perceptrons will add.
    slater = {"orbitals": orbitals[:, None] * model.hilbert.n_orbitals**0.5, "jastrow": jastrow}
    if isinstance(model, JastrowPfaffian):
        return _embed_pfaffian_parameters(model, flatten_dict(slater), seed)
    return _embed_determinant_parameters(model, _match_spin_layout(model, flatten_dict(slater), seed), seed)


def warm_start(
    model: nn.Module, source: nn.Module, variables: Variables, hilbert: DiscreteHilbert, *, seed: int = 0
) -> Variables | None:
    """Convert the variables of `source` to variables at which `model` has the same amplitudes.

    Jastrow-Slater embeds in the Pfaffian and in backflow, and backflow in its full-determinant and pairing
    forms. A backflow model also embeds in one that is wider or deeper, or has more determinants. One with
    residual layers must keep its `width`, `depth` and `full`. An RBM embeds approximately in a wider one,
    whose added units are small. Real parameters embed in complex ones.

    Args:
        model: The model to initialize.
        source: The model that `variables` belong to.
        variables: The variables of `source`.
        hilbert: The Hilbert space of both models.
        seed: The seed of the added parameters.

    Returns:
        The variables of `model`, or None if it cannot represent `source`.
    """
    if model == source:
        return variables
    old = flatten_dict(jax.tree.map(np.asarray, variables["params"]))
    new = flatten_dict(jax.tree.map(np.array, initialize_variables(model, hilbert, seed)["params"]))
    if isinstance(model, JastrowPfaffian) and isinstance(source, JastrowSlater | JastrowPfaffian):
        can_embed = _can_embed(old["jastrow",], new["jastrow",])
        return _embed_pfaffian_parameters(model, old, seed) if can_embed else None
    are_determinants = isinstance(model, DeterminantModel) and isinstance(source, DeterminantModel)
    if are_determinants:
        old = _match_spin_layout(model, old, seed)
    if not all(path in new and _can_embed(old[path], new[path]) for path in old):
        return None
    if are_determinants:
        # A layer's normalization depends on all its units, and plain layers precede the residual ones.
        changes_normalized_units = getattr(source, "residual_depth", 0) and any(
            getattr(model, name) != getattr(source, name) for name in ("width", "depth", "full")
        )
        return None if changes_normalized_units else _embed_determinant_parameters(model, old, seed)
    if any(isinstance(model, rbm) and isinstance(source, rbm) for rbm in (nk.models.RBM, nk.models.RBMSymm)):
        return _embed_rbm_parameters(new, old)
    has_same_layout = _describe_layout(old) == _describe_layout(new)
    return variables if has_same_layout and type(model) is type(source) else None


def perturb_variables(variables: Variables, size: float, seed: int) -> Variables:
    """Add Gaussian noise to each parameter array.

    Args:
        variables: The variables of any model.
        size: The standard deviation, relative to the array's RMS entry, or to 0.1 if that is larger.
        seed: The seed of the noise.

    Returns:
        The new variables.
    """
    rng = np.random.default_rng(seed)

    def perturb_array(array: jax.Array) -> jax.Array:
        values = np.asarray(array)
        deviation = size * max(float(np.sqrt(np.mean(np.abs(values) ** 2))), _MIN_PERTURBATION_SCALE)
        return jnp.asarray(values + rng.normal(0, deviation, values.shape), values.dtype)

    return {**variables, "params": jax.tree.map(perturb_array, variables["params"])}


def _describe_layout(parameters: _FlatParameters) -> dict[tuple[str, ...], tuple]:
    return {path: (array.shape, array.dtype) for path, array in parameters.items()}


def _can_embed(old: np.ndarray, new: np.ndarray) -> bool:
    is_smaller = old.ndim == new.ndim and all(a <= b for a, b in zip(old.shape, new.shape, strict=True))
    return is_smaller and np.can_cast(old.dtype, new.dtype, "same_kind")


def _get_leading_block(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return array[tuple(slice(size) for size in shape)]


def _convert_to_variables(parameters: _FlatParameters) -> Variables:
    return {"params": jax.tree.map(jnp.asarray, unflatten_dict(parameters))}


def _embed_rbm_parameters(new: _FlatParameters, old: _FlatParameters) -> Variables:
    parameters = {path: array * _NEW_UNIT_SCALE for path, array in new.items()}
    for path, array in old.items():
        block = _get_leading_block(parameters[path], array.shape)
        # A real state is a saddle point for complex parameters, so their small imaginary parts stay.
        block[...] = array + (0 if np.iscomplexobj(array) else block - block.real)
    return _convert_to_variables(parameters)


def _embed_pfaffian_parameters(model: JastrowPfaffian, old: _FlatParameters, seed: int) -> Variables:
    """Convert the parameters of a Jastrow-Slater state, or of a Pfaffian with another dtype."""
    pairs = old.get(("pair_matrix",))
    if pairs is None:
        pairs = build_pair_matrix(old["orbitals",][:, 0], model.counts, seed)
    dtype = np.dtype(model.param_dtype)
    arrays = {("jastrow",): old["jastrow",], ("pair_matrix",): pairs}
    return _convert_to_variables(
        {path: (array if dtype.kind == "c" else array.real).astype(dtype) for path, array in arrays.items()}
    )


def _match_spin_layout(model: DeterminantModel, old: _FlatParameters, seed: int) -> _FlatParameters:
    """Merge the spin blocks of `old` if `model` has one determinant over all spins."""
    counts, orbitals = model.counts, old["orbitals",]
    if len(orbitals) <= len(model.block_counts) or ("pairing",) in old:
        return old
    merged = {}
    for path, array in old.items():
        if path[-1] in ("orbitals", "output"):
            blocks = [array[spin, :, :, :count] for spin, count in enumerate(counts)]
            merged[path] = _join_diagonal_blocks(blocks, first_axis=1)[None]
        elif path[-1] == "jastrow":
            merged[path] = array
        elif path[-1].startswith("kernel") and path[-1] != "kernel_0":
            merged[path] = _join_diagonal_blocks(list(array), first_axis=0)[None]
        else:
            merged[path] = np.concatenate(array)[None]
    # A block-diagonal matrix is a saddle point. A block-triangular one has the same determinant and is not.
    spins = np.arange(len(counts))
    is_upper = np.repeat(spins, orbitals.shape[2])[:, None] < np.repeat(spins, counts)
    deviation = _SPIN_MIXING_SCALE * np.sqrt(np.mean(np.abs(orbitals) ** 2))
    merged["orbitals",] += is_upper * np.random.default_rng(seed).normal(
        0, deviation, merged["orbitals",].shape
    )
    return merged


def _join_diagonal_blocks(blocks: list[np.ndarray], first_axis: int) -> np.ndarray:
    """Return the direct sum of `blocks` over all axes from `first_axis` on."""
    sizes = np.array([block.shape[first_axis:] for block in blocks])
    joined = np.zeros((*blocks[0].shape[:first_axis], *sizes.sum(0)), blocks[0].dtype)
    for block, size, end in zip(blocks, sizes, sizes.cumsum(0), strict=True):
        slices: list[slice] = list(map(slice, end - size, end))
        joined[(slice(None),) * first_axis + tuple(slices)] = block
    return joined


def _embed_determinant_parameters(model: DeterminantModel, old: _FlatParameters, seed: int) -> Variables:
    """Copy a smaller model's parameters into `model`, so that no added parameter changes the amplitudes."""
    new = flatten_dict(jax.tree.map(np.array, initialize_variables(model, model.hilbert, seed)["params"]))
    orbitals = new["orbitals",]
    _, term_count, _, orbital_count = old["orbitals",].shape
    source_terms = np.arange(orbitals.shape[1]) % term_count
    for path in new:
        if path[-1] == "output":
            new[path][...] = 0
        elif path[-1].startswith("kernel") and path not in old and (*path[:-1], "kernel_0") in old:
            # An added layer passes its inputs on, since they are already rectified.
            new[path][...] = np.eye(new[path].shape[-1])
    for path, array in old.items():
        if path[-1] in ("orbitals", "output", "pairing"):
            array = array.take(source_terms, axis=0 if path[-1] == "pairing" else 1)
        if path[-1].startswith("kernel"):
            new[path][:, : array.shape[1]] = 0
        _get_leading_block(new[path], array.shape)[...] = array if np.iscomplexobj(new[path]) else array.real

    # The added orbitals complete the basis, so that pairing can mix in any state at first order.
    basis = np.linalg.qr(orbitals[..., :orbital_count], mode="complete").Q * model.hilbert.n_orbitals**0.5
    basis_size = min(orbitals.shape[3], basis.shape[3])
    orbitals[..., orbital_count:basis_size] = basis[..., orbital_count:basis_size]

    if len(source_terms) > term_count:
        # The copies of a term divide its weight. Equal copies get equal updates, so the weights differ.
        block = int(np.argmax(model.block_counts))
        weights = 1 / (1 + np.arange(len(source_terms)) // term_count) ** 2
        weights /= np.bincount(source_terms, weights)[source_terms]
        factors = weights ** (1 / model.block_counts[block])
        orbitals[block] *= factors[:, None, None]
        new["backflow", "output"][block] *= factors[:, None, None, None]
    return _convert_to_variables(new)
