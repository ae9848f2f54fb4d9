"""The models against their formulas, written out one configuration at a time."""

import dataclasses
import itertools

import jax
import netket as nk
import numpy as np
import oracle
import pytest

from projdsl import SpecError
from projdsl.execution import get_execution_config, use_execution_config
from projdsl.models import (
    JastrowPfaffian,
    JastrowSlater,
    PairingBackflow,
    SlaterBackflow,
    mean_field_start,
    warm_start,
)
from projdsl.models.initialization import perturb_variables
from projdsl.nn.networks import bind_incremental_network
from projdsl.nn.protocols import Changes


def create_hilbert(sites, *counts):
    if len(counts) == 1:
        return nk.hilbert.SpinOrbitalFermions(sites, n_fermions=counts[0])
    return nk.hilbert.SpinOrbitalFermions(sites, s=1 / 2, n_fermions_per_spin=counts)


def draw_variables(model):
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros(model.hilbert.size))
    rng = np.random.default_rng(1)

    def draw_leaf(leaf):
        real, imaginary = rng.normal(size=(2, *leaf.shape)) / leaf.shape[-1] ** 0.5
        return (real + 1j * imaginary if leaf.dtype.kind == "c" else real).astype(leaf.dtype)

    return jax.tree.map(draw_leaf, shapes)


def draw_configurations(hilbert, count, rng):
    shape = (count, len(hilbert.n_fermions_per_spin), hilbert.n_orbitals)
    is_occupied = rng.random(shape).argsort() < np.reshape(hilbert.n_fermions_per_spin, (-1, 1))
    return is_occupied.reshape(count, -1).astype(np.int8)


def select_backend(use_cpu_kernels):
    return use_execution_config(dataclasses.replace(get_execution_config(), use_cpu_kernels=use_cpu_kernels))


def convert_parameters(variables):
    return jax.tree.map(np.asarray, variables["params"])


def apply_relu(z):
    return np.maximum(z.real, 0) + 1j * np.maximum(z.imag, 0)


def apply_perceptrons(weights, x):
    outputs = []
    for head, output in enumerate(weights["output"]):
        h = x
        for layer in range(sum(name.startswith("kernel") for name in weights)):
            z = weights[f"kernel_{layer}"][head] @ h + weights[f"bias_{layer}"][head]
            h = apply_relu(z)
        for layer, kernel in enumerate(
            weights["residual_kernel"][head] if "residual_kernel" in weights else []
        ):
            z = z + kernel @ (h - h.mean()) / np.sqrt(h.var() + 1e-5) + weights["residual_bias"][head, layer]
            h = apply_relu(z)
        outputs.append(output @ h)
    return np.array(outputs)


def evaluate_formula(params, n):
    x = 2.0 * n - 1
    if "pair_matrix" in params:
        pairs = params["pair_matrix"] - params["pair_matrix"].T
        modes = [*np.flatnonzero(n), *range(len(n), len(pairs))]
        return np.exp(-x @ params["jastrow"] @ x / 2) * oracle.expand_pfaffian(pairs[np.ix_(modes, modes)])
    phi = params["orbitals"] + (apply_perceptrons(params["backflow"], x) if "backflow" in params else 0)
    rows = [orbitals[:, filled == 1] for orbitals, filled in zip(phi, n.reshape(len(phi), -1), strict=True)]
    if "pairing" in params:
        down, up = rows
        s = params["pairing"] + apply_perceptrons(params["pairing_backflow"], x)[0]
        unpaired = (up @ s)[:, :, down.shape[1] : up.shape[1]]
        terms = np.linalg.det(np.concatenate([up @ s @ down.swapaxes(1, 2), unpaired], axis=2))
    else:
        terms = np.prod([np.linalg.det(r[:, :, : r.shape[1]]) for r in rows], axis=0)
    return np.exp(-x @ params["jastrow"] @ x / 2) * terms.sum()


MODELS = {
    "jastrow": JastrowSlater(create_hilbert(4, 2, 2), param_dtype=float),
    "one spin only": JastrowSlater(create_hilbert(4, 0, 2), param_dtype=float),
    "unequal, deep, summed": SlaterBackflow(create_hilbert(5, 3, 1), 4, 2, 2, param_dtype=float),
    "spinless complex": SlaterBackflow(create_hilbert(5, 2), 4, determinants=2, param_dtype=complex),
    "many holes, large": SlaterBackflow(create_hilbert(36, 9), 2, param_dtype=float),
    "unequal, wide": SlaterBackflow(create_hilbert(7, 5, 3), 11, determinants=2, param_dtype=float),
    "full": SlaterBackflow(create_hilbert(5, 2, 3), 3, full=True, param_dtype=float),
    "pairing": PairingBackflow(create_hilbert(4, 1, 2), 4, determinants=2, param_dtype=float),
    "residual": SlaterBackflow(create_hilbert(5, 2, 3), 5, residual_depth=2, param_dtype=complex),
    "pfaffian, odd": JastrowPfaffian(create_hilbert(5, 3, 2), param_dtype=float),
}


@pytest.mark.parametrize(
    ("name", "use_cpu_kernels"),
    [
        *((name, True) for name in MODELS if name not in ("unequal, wide", "full")),
        ("unequal, deep, summed", False),
        ("pfaffian, odd", False),
    ],
)
def test_amplitudes_and_gradients_follow_the_formula(name, use_cpu_kernels):
    model = MODELS[name]
    params = convert_parameters(draw_variables(model))
    n = draw_configurations(model.hilbert, 38, np.random.default_rng(0))

    def compute_total(params):
        psi = jax.numpy.exp(model.apply({"params": params}, n.reshape(2, 19, -1)))
        return psi.real.sum(), psi

    with select_backend(use_cpu_kernels):
        lowered = jax.jit(jax.grad(compute_total, has_aux=True)).lower(params)
    assert ("@projdsl_" in lowered.as_text()) == use_cpu_kernels
    gradient, psi = lowered.compile()(params)
    np.testing.assert_allclose(
        psi, np.reshape([evaluate_formula(params, row) for row in n], (2, 19)), rtol=1e-9
    )

    direction = convert_parameters(perturb_variables({"params": params}, 1, 2))
    ends = [jax.tree.map(lambda p, d, h=h: p + h * d, params, direction) for h in (1e-7, -1e-7)]
    slope = sum(evaluate_formula(ends[0], row) - evaluate_formula(ends[1], row) for row in n).real / 2e-7
    actual = sum(jax.tree.leaves(jax.tree.map(lambda g, d: np.sum(g * d).real, gradient, direction)))
    assert actual == pytest.approx(slope, rel=1e-5)


def draw_changes(n, spin_count, hop_count, rng):
    """Return the modes and deltas of up to `hop_count` hops, in shuffled slots."""
    modes, deltas = rng.integers(len(n), size=2 * hop_count), np.zeros(2 * hop_count, np.float32)
    blocks = np.arange(len(n)) // (len(n) // spin_count)
    is_unused = np.ones(len(n), bool)
    for slots in rng.permutation(2 * hop_count).reshape(-1, 2):
        is_allowed = is_unused & (blocks == rng.integers(spin_count))
        choices = [np.flatnonzero(is_allowed & (n == value)) for value in (1, 0)]
        if all(map(len, choices)) and rng.random() < 0.9:
            modes[slots], deltas[slots] = [rng.choice(choice) for choice in choices], [-1, 1]
            is_unused[modes[slots]] = False
    return modes, deltas


def check_incremental_updates(model, variables, n, hop_count, tolerance):
    """Compare the neighbors of `n`, and those after an update, with the formula. Return the program."""
    rng, params = np.random.default_rng(2), convert_parameters(variables)

    def draw_neighbors(n):
        drawn = [[draw_changes(row, len(model.counts), hop_count, rng) for _ in range(11)] for row in n]
        modes, deltas = np.moveaxis(drawn, 2, 0)
        neighbors = n[:, None] + (deltas[..., None] * (modes[..., None] == np.arange(n.shape[1]))).sum(2)
        return Changes(modes.astype(np.int32), deltas.astype(np.float32)), neighbors

    def evaluate_twice(variables, n, first, second):
        network = bind_incremental_network(model, variables)
        cache = network.create_cache(n)
        updated = network.update_cache(cache, jax.tree.map(lambda array: array[:, 0], first))
        return network.evaluate_changes(cache, first), network.evaluate_changes(updated, second)

    first, first_neighbors = draw_neighbors(n)
    second, second_neighbors = draw_neighbors(first_neighbors[:, 0])
    lowered = jax.jit(evaluate_twice).lower(variables, n, first, second)
    results = lowered.compile()(variables, n, first, second)
    for (logabs, sign), neighbors in zip(results, (first_neighbors, second_neighbors), strict=True):
        expected = np.apply_along_axis(lambda row: evaluate_formula(params, row), -1, neighbors)
        np.testing.assert_allclose(abs(sign), 1, rtol=tolerance)
        np.testing.assert_allclose(
            sign * np.exp(logabs), expected, tolerance, tolerance * np.median(abs(expected).max(1))
        )
    return lowered.as_text()


@pytest.mark.parametrize(
    ("name", "use_cpu_kernels"),
    [
        *(
            (name, True)
            for name in MODELS
            if name not in ("jastrow", "many holes, large", "unequal, deep, summed")
        ),
        ("unequal, wide", False),
        ("pfaffian, odd", False),
    ],
)
def test_incremental_updates_follow_the_formula(name, use_cpu_kernels):
    model = MODELS[name]
    n = draw_configurations(model.hilbert, 9, np.random.default_rng(0))
    with select_backend(use_cpu_kernels):
        text = check_incremental_updates(model, draw_variables(model), n, 2, 1e-9)
    assert ("@projdsl_update_hop_ratios" in text) == (use_cpu_kernels and type(model) is JastrowSlater)
    assert ("@projdsl_evaluate_neighbors" in text) == (use_cpu_kernels and type(model) is SlaterBackflow)
    assert ("@projdsl_compute_pair_ratios" in text) == (use_cpu_kernels and type(model) is JastrowPfaffian)


@pytest.mark.parametrize(
    ("model_class", "dtype", "hop_count", "use_cpu_kernels"),
    [
        (JastrowSlater, "float32", 1, True),
        (JastrowSlater, "complex128", 2, True),
        (JastrowSlater, "float64", 1, False),
        (SlaterBackflow, "float32", 1, True),
    ],
)
def test_incremental_updates_are_correct_where_the_amplitude_vanishes(
    model_class, dtype, hop_count, use_cpu_kernels
):
    model = model_class(create_hilbert(6, 3, 3), param_dtype=dtype)
    variables = draw_variables(model)
    params = variables["params"]
    for array in [params["orbitals"], *([params["backflow"]["output"]] if "backflow" in params else [])]:
        array[:, :, 0], array[:, :, 1] = 0, array[:, :, 2]
    # A zero row, equal rows, both, and a regular matrix, in each combination of the two spins.
    blocks = [[1, 0, 0, 1, 1, 0], [0, 1, 1, 0, 0, 1], [1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]]
    n = np.int8([down + up for down, up in itertools.product(blocks, repeat=2)] + [blocks[3] * 2] * 16)
    with select_backend(use_cpu_kernels):
        check_incremental_updates(model, variables, n, hop_count, 300 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "use_cpu_kernels"),
    [("float64", True), ("float64", False), pytest.param("float32", True, marks=pytest.mark.slow)],
)
def test_pfaffian_hops_are_correct_where_the_amplitude_vanishes(dtype, use_cpu_kernels):
    model = JastrowPfaffian(create_hilbert(6, 3, 3), param_dtype=dtype)
    variables = draw_variables(model)
    pairs = variables["params"]["pair_matrix"]
    # Mode 0 has no partner, and modes 1 and 2 have the same ones.
    pairs[0] = pairs[:, 0] = 0
    pairs[1] = pairs[2]
    pairs[:, 1] = pairs[:, 2]
    n = draw_configurations(model.hilbert, 40, np.random.default_rng(0))
    assert 10 < (n[:, 0] | n[:, 1] & n[:, 2]).sum() < 30
    with select_backend(use_cpu_kernels):
        check_incremental_updates(model, variables, n, 1, 300 * np.finfo(dtype).eps)


def test_two_hops_of_different_spins_use_the_cached_ratios(monkeypatch):
    model = MODELS["jastrow"]
    variables, n = draw_variables(model), np.int8([[1, 0, 1, 0, 0, 1, 1, 0]])
    changes = Changes(np.int32([[[7, 0, 5, 3]]]), np.float32([[[1, -1, -1, 1]]]))
    monkeypatch.setattr(jax.lax, "cond", lambda predicate, _, otherwise: (predicate, otherwise()))
    network = bind_incremental_network(model, variables)
    needs_full_pass, (logabs, sign) = jax.jit(
        lambda: network.evaluate_changes(network.create_cache(n), changes)
    )()
    expected = evaluate_formula(convert_parameters(variables), np.int8([0, 0, 1, 1, 0, 0, 1, 1]))
    assert not needs_full_pass
    np.testing.assert_allclose(sign * np.exp(logabs), expected)


def test_second_derivatives_and_mapped_parameters_match_the_plain_jax_path():
    model = MODELS["full"]
    variables, n = draw_variables(model), draw_configurations(model.hilbert, 3, np.random.default_rng(0))

    def compute_results(variables):
        gradient = jax.grad(lambda v: model.apply(v, n).real.sum())
        stacked = jax.tree.map(lambda leaf: jax.numpy.stack([leaf, 2 * leaf]), variables)
        return jax.jvp(gradient, (variables,), (variables,))[1], jax.vmap(model.apply, (0, None))(stacked, n)

    actual = jax.jit(compute_results)(variables)
    with select_backend(False):
        expected = jax.jit(compute_results)(variables)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8), actual, expected)


@pytest.mark.parametrize("name", ["jastrow", "unequal, wide"])
def test_empty_batches_and_wrong_particle_numbers_give_finite_results(name):
    model = MODELS[name]
    n = np.repeat(np.int8([[0], [1]]), model.hilbert.size, axis=1)
    logs, no_logs = jax.jit(lambda v: (model.apply(v, n), model.apply(v, n[:0])))(draw_variables(model))
    assert np.isfinite(logs).all() and no_logs.shape == (0,)


def test_float32_parameters_give_float32_signed_amplitudes():
    model = PairingBackflow(create_hilbert(4, 2, 2), 4)
    n = np.zeros(8, np.int8)
    variables = jax.eval_shape(model.init, jax.random.key(0), n)
    log_psi = jax.eval_shape(model.apply, variables, n)
    signed = jax.eval_shape(lambda v: model.apply(v, n, method="signed"), variables)
    assert (log_psi.shape, log_psi.dtype) == ((), np.complex64)
    assert [part.dtype for part in signed] == [np.float32, np.float32]


def test_warm_start_preserves_the_amplitudes():
    hilbert = create_hilbert(4, 1, 2)
    n = np.int8(
        [row for row in itertools.product([0, 1], repeat=8) if (sum(row[:4]), sum(row[4:])) == (1, 2)]
    )
    models = [
        JastrowSlater(hilbert, param_dtype=float),
        SlaterBackflow(hilbert, 3, 2, param_dtype=float),
        PairingBackflow(hilbert, 5, 2, 2, orbitals=3, param_dtype=float),
        PairingBackflow(hilbert, 6, 2, 3, param_dtype=complex),
    ]
    for source, model in itertools.pairwise(models):
        variables = draw_variables(source)
        initial_variables = warm_start(model, source, variables, hilbert)
        actual, expected = (
            [evaluate_formula(convert_parameters(v), row) for row in n]
            for v in (initial_variables, variables)
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-9)
    assert warm_start(models[1], models[2], draw_variables(models[2]), hilbert) is None


def assert_warm_start_is_exact(model, source, variables):
    converted = warm_start(model, source, variables, source.hilbert)
    n = draw_configurations(source.hilbert, 9, np.random.default_rng(0))
    actual, expected = (
        [evaluate_formula(convert_parameters(v), row) for row in n] for v in (converted, variables)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
    return converted


@pytest.mark.slow
def test_warm_start_into_deeper_backflow_preserves_the_amplitudes():
    hilbert = create_hilbert(4, 1, 2)
    models = [
        SlaterBackflow(hilbert, 3, param_dtype=float),
        SlaterBackflow(hilbert, 4, 2, residual_depth=1, param_dtype=float),
        SlaterBackflow(hilbert, 4, 2, 2, residual_depth=2, param_dtype=complex),
    ]
    for source, model in itertools.pairwise(models):
        assert_warm_start_is_exact(model, source, draw_variables(source))
    for changes in ({"width": 5}, {"depth": 3}, {"residual_depth": 0}):
        assert warm_start(models[1].clone(**changes), models[1], draw_variables(models[1]), hilbert) is None


@pytest.mark.parametrize(
    ("counts", "dtype"), [((2, 2), float), ((3, 2), complex), ((1, 4), float), ((0, 2), float), ((3,), float)]
)
def test_pfaffian_holds_a_jastrow_slater_state(counts, dtype):
    source = JastrowSlater(create_hilbert(5, *counts), param_dtype=dtype)
    model = JastrowPfaffian(source.hilbert, param_dtype=dtype)
    converted = assert_warm_start_is_exact(model, source, draw_variables(source))
    assert_warm_start_is_exact(model.clone(param_dtype="complex128"), model, converted)


def test_pfaffian_start_responds_to_same_spin_pairs_and_rejects_backflow():
    source = MODELS["jastrow"]
    model, n = JastrowPfaffian(source.hilbert, param_dtype=float), np.int8([1, 1, 0, 0, 0, 1, 1, 0])
    params = jax.tree.map(
        np.array, warm_start(model, source, draw_variables(source), source.hilbert)["params"]
    )
    before = evaluate_formula(params, n)
    params["pair_matrix"][0, 1] += 1e-6
    assert abs(evaluate_formula(params, n) / before - 1) > 1e-8
    backflow = SlaterBackflow(source.hilbert, 2, param_dtype=float)
    assert warm_start(model, backflow, draw_variables(backflow), source.hilbert) is None


def test_full_determinant_preserves_a_spin_block_state_and_can_mix_the_spins():
    source = MODELS["unequal, deep, summed"]
    hilbert, variables = source.hilbert, draw_variables(source)
    model = SlaterBackflow(hilbert, 5, 2, 3, full=True, param_dtype=float)
    converted = warm_start(model, source, variables, hilbert)
    n = draw_configurations(hilbert, 9, np.random.default_rng(0))
    actual, expected = (
        [evaluate_formula(convert_parameters(v), row) for row in n] for v in (converted, variables)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
    params = jax.tree.map(np.array, converted["params"])
    params["orbitals"][:, :, 5:, :3] += 1e-6
    assert abs(np.divide([evaluate_formula(params, row) for row in n], expected) - 1).max() > 1e-8
    assert warm_start(source, model, converted, hilbert) is None


def compute_initial_energy(hilbert, hopping, U):
    """Return the energy at `mean_field_start` of a Hubbard model, from its one-body density matrices."""
    sites = hilbert.n_orbitals
    terms = {f"{i}^ {i} {i + sites}^ {i + sites}": U for i in range(sites)}
    for offset in (0, sites):
        terms |= {f"{i + offset}^ {j + offset}": hopping[i, j] for i, j in np.argwhere(hopping)}
    H = nk.operator.FermionOperator2nd(hilbert, list(terms), list(map(float, terms.values())))
    params = convert_parameters(mean_field_start(JastrowSlater(hilbert, param_dtype=float), H))
    assert not params["jastrow"].any()
    orbitals = [
        block[0, :, :count]
        for block, count in zip(params["orbitals"], hilbert.n_fermions_per_spin, strict=True)
    ]
    down, up = (block @ np.linalg.pinv(block) for block in orbitals)
    return np.sum(hopping * (down + up)) + U * np.diag(down) @ np.diag(up)


def test_mean_field_start_is_exact_without_interaction():
    hopping = np.diag([0.7, 0, 0, 0, 0])
    for i, j in [(0, 1), (1, 2), (2, 3), (3, 4), (4, 0), (0, 2)]:
        hopping[i, j] = hopping[j, i] = -1
    levels = np.linalg.eigvalsh(hopping)
    actual = compute_initial_energy(create_hilbert(5, 3, 2), hopping, U=0)
    assert actual == pytest.approx(levels[:3].sum() + levels[:2].sum(), abs=1e-8)


def test_mean_field_start_matches_the_unrestricted_dimer_solution_at_half_interaction():
    U = 8
    bond = 2 / (U / 2)
    actual = compute_initial_energy(create_hilbert(2, 1, 1), np.eye(2) - 1, U)
    assert actual == pytest.approx(-2 * bond + U * bond**2 / 2, abs=1e-4)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: JastrowSlater(nk.hilbert.Spin(1 / 2, 4)), "for fermions"),
        (lambda: JastrowSlater(nk.hilbert.SpinOrbitalFermions(4, s=1 / 2, n_fermions=2)), "of each spin"),
        (lambda: SlaterBackflow(create_hilbert(4, 2, 2), width=0), "width"),
        (lambda: SlaterBackflow(create_hilbert(4, 2, 2), residual_depth=-1), "residual_depth"),
        (lambda: JastrowPfaffian(nk.hilbert.Spin(1 / 2, 4)), "for fermions"),
        (lambda: PairingBackflow(create_hilbert(4, 2)), "spin-1/2"),
        (lambda: PairingBackflow(create_hilbert(4, 2, 2), full=True), "full"),
        (lambda: PairingBackflow(create_hilbert(4, 2, 2), orbitals=2), "nothing to pair"),
    ],
)
def test_unsuitable_spaces_and_sizes_are_rejected(build, cause):
    with pytest.raises(SpecError, match=cause):
        build()
