"""The models that a run file can name. JAX is imported only when one is built."""

from typing import TYPE_CHECKING, Any

from projdsl import models
from projdsl.errors import SpecError
from projdsl.language.context import Context
from projdsl.language.registry import register

if TYPE_CHECKING:
    from netket.utils.group import PermutationGroup

type Module = Any
"""A `flax.linen.Module`. The registry evaluates annotations, and must not import Flax."""

PRECISION = "the precision"
"""The key of the binding that holds "single" or "double". It is not an identifier, so no spec can use it."""

_FERMION_SYSTEM = ("square(2)", "fermions(2, 2)")
_MAX_WIDTH = 16384
_MAX_SIZES = {"width": _MAX_WIDTH, "orbitals": _MAX_WIDTH, "alpha": 256, "features": 256}
_DEFAULT_MAX_SIZE = 64
_RBM_WEIGHT_SCALE = 0.3


def _select_dtype(context: Context, is_complex: bool) -> str:
    if context.bindings.get(PRECISION, "single") == "double":
        return "complex128" if is_complex else "float64"
    return "complex64" if is_complex else "float32"


def _validate_sizes(context: Context, **sizes: float) -> None:
    for name, size in sizes.items():
        maximum = _MAX_SIZES.get(name, _DEFAULT_MAX_SIZE)
        allows_zero = name == "residual_depth"
        if not (0 < size <= maximum or (allows_zero and size == 0)):
            minimum = "at least 0" if allows_zero else "above 0"
            raise context.make_error(
                f"{name} must be {minimum} and at most {maximum}, not {size}", argument=name
            )


def _build_fermion_model(context: Context, model_class: type, is_complex: bool, **options: int) -> Module:
    try:
        return model_class(context.hilbert, param_dtype=_select_dtype(context, is_complex), **options)
    except SpecError as error:
        raise context.make_error(error.message, *error.details) from None


def _build_translation_group(context: Context) -> "PermutationGroup":
    from netket.utils.group import Identity, Permutation, PermutationGroup

    permutations = context.get_geometry().translations.perms
    if context.space.fermionic_modes.any() or context.hilbert.size != permutations.shape[1]:
        raise context.make_error(
            f"a translation-invariant {context.name} needs one spin or boson per site, not {context.hilbert}",
            "Use a model without built-in symmetry and project it with translate(k=...).",
        )
    if len(permutations) == 1:
        raise context.make_error(f"a translation-invariant {context.name} needs a periodic direction")
    elements = [Identity(), *(Permutation(permutation_array=images) for images in permutations[1:])]
    return PermutationGroup(elements, degree=context.hilbert.size)


@register("model", example="jastrow_slater", on=_FERMION_SYSTEM)
def jastrow_slater(context: Context, complex: bool = False) -> Module:
    """A Jastrow factor times one Slater determinant for each spin."""
    return _build_fermion_model(context, models.JastrowSlater, complex)


@register("model", example="backflow(width=64)", on=_FERMION_SYSTEM)
def backflow(
    context: Context,
    width: int = 64,
    depth: int = 1,
    determinants: int = 1,
    complex: bool = False,
    full: bool = False,
    residual_depth: int = 0,
) -> Module:
    """Jastrow-Slater whose orbitals a network corrects for each configuration.

    With `full=true`, one determinant covers both spins. `residual_depth` adds normalised residual layers,
    which start as the identity.
    """
    sizes = {"width": width, "depth": depth, "determinants": determinants, "residual_depth": residual_depth}
    _validate_sizes(context, **sizes)
    return _build_fermion_model(context, models.SlaterBackflow, complex, full=full, **sizes)


@register("model", example="pairing_backflow(width=32)", on=_FERMION_SYSTEM)
def pairing_backflow(
    context: Context,
    width: int = 64,
    depth: int = 1,
    determinants: int = 1,
    orbitals: int | None = None,
    complex: bool = False,
    residual_depth: int = 0,
) -> Module:
    """A Jastrow factor times a determinant of up-down pairs, over `orbitals` orbitals (all by default)."""
    sizes = {"width": width, "depth": depth, "determinants": determinants, "residual_depth": residual_depth}
    if orbitals is not None:
        sizes["orbitals"] = orbitals
    _validate_sizes(context, **sizes)
    return _build_fermion_model(context, models.PairingBackflow, complex, **sizes)


@register("model", example="pfaffian", on=_FERMION_SYSTEM)
def pfaffian(context: Context, complex: bool = False) -> Module:
    """A Jastrow factor times the Pfaffian of a pair matrix. It holds every Jastrow-Slater and BCS state."""
    return _build_fermion_model(context, models.JastrowPfaffian, complex)


@register("model", example="rbm(alpha=2)")
def rbm(
    context: Context, alpha: float = 1, complex: bool = False, symmetric: bool = False, bias: bool = True
) -> Module:
    """NetKet's restricted Boltzmann machine, with `alpha` hidden units for each site.

    A real one is positive, so it needs `marshall` or `complex=true` where the state changes sign.
    With `symmetric=true` it is translation invariant, which is the sector k = 0.
    With `bias=false` it is even under a flip of all spins, at no cost in passes.
    """
    import netket as nk
    from jax.nn.initializers import normal

    _validate_sizes(context, alpha=alpha)
    mode_count = context.hilbert.size
    # Weights near zero are a saddle point for a projected state, whose odd orders cancel.
    initializer = normal(_RBM_WEIGHT_SCALE / mode_count**0.5)
    options = {"alpha": alpha, "param_dtype": _select_dtype(context, complex), "kernel_init": initializer}
    options |= {"use_hidden_bias": bias, "use_visible_bias": bias}
    group = _build_translation_group(context) if symmetric else None
    min_unit_count = 1 if group is None else len(group)
    if alpha * mode_count < min_unit_count:
        raise context.make_error(
            f"alpha={alpha} leaves no hidden unit on {mode_count} sites",
            f"Use at least alpha={min_unit_count}/{mode_count}.",
            argument="alpha",
        )
    return nk.models.RBM(**options) if group is None else nk.models.RBMSymm(group, **options)


@register("model", example="gcnn(layers=2, features=4)")
def gcnn(context: Context, layers: int = 2, features: int = 4, complex: bool = False) -> Module:
    """NetKet's group convolutional network over the translations, which is in the sector k = 0.

    A real one is positive, so it needs `marshall` or `complex=true` where the state changes sign.
    """
    import netket as nk
    import numpy as np
    from netket.utils import HashableArray

    _validate_sizes(context, layers=layers, features=features)
    group = _build_translation_group(context)
    # NetKet's tables are in double precision. They would promote the activations, and its layers would
    # then discard the imaginary parts of single-precision complex ones.
    irreps = [
        HashableArray(irrep.astype(_select_dtype(context, np.iscomplexobj(irrep))))
        for irrep in group.irrep_matrices()
    ]
    model = nk.models.GCNN(
        group,
        mode="irreps",
        layers=layers,
        features=features,
        param_dtype=_select_dtype(context, complex),
        complex_output=complex,
    )
    characters = HashableArray(np.ones(len(group), _select_dtype(context, False)))
    return model.clone(irreps=tuple(irreps), characters=characters)


@register("model", example="mlp(width=32, depth=2)")
def mlp(context: Context, width: int = 64, depth: int = 2, complex: bool = False) -> Module:
    """NetKet's multilayer perceptron for log ψ, with `depth` hidden layers."""
    import netket as nk

    _validate_sizes(context, width=width, depth=depth)
    options = {"hidden_activations": nk.nn.activation.log_cosh} if complex else {}
    return nk.models.MLP(hidden_dims=(width,) * depth, param_dtype=_select_dtype(context, complex), **options)
