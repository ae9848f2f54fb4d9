"""Local values against dense matrices on each path, with the number of network evaluations."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import netket as nk
import numpy as np
import oracle
import plans
import pytest
from lookup_models import IncrementalLookupModel, SignedLookupModel, build_lookup_model, count_evaluations

import projdsl
from projdsl.estimators.connections import is_traceable
from projdsl.estimators.local_values import compute_local_values, estimate_local_values
from projdsl.estimators.term_sampling import select_terms
from projdsl.execution import ExecutionConfig, use_execution_config
from projdsl.nn.variables import nest_variables


def build_problem(system, spec, model_class, sample_count, seed=0):
    """Project a peaked random vector, a fifth of whose amplitudes are exactly zero."""
    rng, system = np.random.default_rng(seed), plans.get_system(*system)
    bare = np.exp(rng.normal(size=(system.hilbert.n_states, 2)) @ [1, 2j])
    bare *= rng.random(len(bare)) > 0.2
    network, variables = build_lookup_model(model_class, system.hilbert, bare)
    pipeline = projdsl.compile(spec, hilbert=system.hilbert, G=system.graph)
    psi = plans.build_plan_matrix(pipeline) @ bare
    rows = rng.choice(len(psi), sample_count, p=abs(psi) ** 2 / np.vdot(psi, psi).real)
    arguments = (
        pipeline.wrap(network, warn=False),
        pipeline.plan.space,
        nest_variables(variables, len(pipeline.plan.steps)),
        np.asarray(system.hilbert.all_states())[rows],
    )
    return SimpleNamespace(
        arguments=arguments,
        hamiltonian=system.hamiltonian,
        passes=pipeline.passes,
        dimension=pipeline.dimension,
        compute_expected=lambda matrix: (matrix @ psi)[rows] / psi[rows],
    )


HUBBARD_RING = ("chain(6)", "fermions(2, 2)", "hubbard(U=4)")
CASES = [
    (HUBBARD_RING, "keep(all(n < 2)) |> translate(k=pi/3)"),
    (("square(3)", "fermions(3)", "tv(V=1)"), "translate(k=0) |> group(C4v, chars=E)"),
    (("chain(10)", "spins(1/2, sz=0)", "heisenberg"), "translate(k=pi/5) |> spinflip(-1) |> marshall"),
    (("chain(6)", "fermions(3, 3)", "hubbard(U=4)"), "translate(k=0) |> particlehole(1) |> spinflip(-1)"),
    (("chain(6)", "fermions(2, 1)", "hubbard(U=4, twist=0.7)"), "translate(k=0.35, twist=0.7)"),
    (("chain(6)", "bosons(4, n_max=3)", "hubbard(U=4)"), "keep(all(n < 3))"),
]


@pytest.mark.parametrize(("system", "spec"), CASES)
def test_incremental_path_equals_dense_local_values(system, spec):
    problem = build_problem(system, spec, IncrementalLookupModel, 3)
    values, counts = count_evaluations(compute_local_values, *problem.arguments, problem.hamiltonian)
    np.testing.assert_allclose(values, problem.compute_expected(problem.hamiltonian.to_sparse()), atol=1e-9)
    assert counts["signed"] == counts["cache"] == 3 * problem.passes
    assert counts["incremental"] > 0 == counts["call"]


@pytest.mark.parametrize(("system", "spec"), CASES[:3])
@pytest.mark.cpu_only
def test_orbit_path_equals_dense_local_values_and_evaluates_each_orbit_once(system, spec):
    problem = build_problem(system, spec, SignedLookupModel, 1501)
    is_numba = "marshall" in spec
    operator = problem.hamiltonian.to_numba_operator() if is_numba else problem.hamiltonian
    with use_execution_config(replace(ExecutionConfig.for_cpu(), thread_count=1, max_tile_rows=64)):
        values, counts = count_evaluations(compute_local_values, *problem.arguments, operator)
    np.testing.assert_allclose(values, problem.compute_expected(operator.to_sparse()), atol=1e-9)
    # A two-dimensional irrep shares only equal configurations. The margin is for tile padding.
    distinct_count = problem.hamiltonian.hilbert.n_states if "chars=E" in spec else problem.dimension
    assert counts["signed"] <= (distinct_count + 20) * problem.passes


@pytest.mark.parametrize(
    "config",
    [replace(ExecutionConfig.for_cpu(), chunk_size=5), ExecutionConfig.for_accelerator()],
    ids=["small chunks", "accelerator"],
)
def test_asymmetric_operator_with_large_changes_is_restricted_to_the_space(config):
    problem = build_problem(("chain(8)", "spins(1/2, sz=0)"), "translate(k=pi/4)", IncrementalLookupModel, 5)
    hilbert = problem.arguments[1].hilbert
    strings, weights = ["XXXXIIII", "IYZXIIII", "XIIIIIII", "IIZIIIII"], [0.7, 0.3j, 1.0, 0.5]
    operator = nk.operator.PauliStrings(hilbert, strings, weights)
    whole_space = nk.hilbert.Spin(1 / 2, 8)
    inside = np.asarray(whole_space.states_to_numbers(oracle.list_states(hilbert)))
    matrix = nk.operator.PauliStrings(whole_space, strings, weights).to_dense()[np.ix_(inside, inside)]
    with use_execution_config(config):
        values = compute_local_values(*problem.arguments, operator)
    np.testing.assert_allclose(values, problem.compute_expected(matrix), atol=1e-9)


@pytest.mark.parametrize("model_class", [SignedLookupModel, IncrementalLookupModel])
def test_sampled_group_sum_is_unbiased_and_reports_its_variance(model_class):
    spec, repeat_count, term_count = "translate(k=0) |> group(point(G), chars=odd) |> spinflip(-1)", 512, 6
    problem = build_problem(HUBBARD_RING, spec, model_class, 4)
    *arguments, samples = problem.arguments
    expected = problem.compute_expected(problem.hamiltonian.to_sparse())
    (values, added_variance), counts = count_evaluations(
        estimate_local_values,
        *arguments,
        np.tile(samples, (repeat_count, 1)),
        problem.hamiltonian,
        term_count=term_count,
        key=jax.random.key(0),
        reference=-3.0,
    )
    values = np.reshape(values, (repeat_count, -1))
    z_scores = abs(values.mean(axis=0) - expected) / np.sqrt(values.var(axis=0) / repeat_count)
    assert z_scores.max() < 4
    assert 1 / 3 < added_variance.mean() / values.var(axis=0).mean() < 3
    # The whole sum at each sample, and one block of 16 neighbors for each drawn term.
    assert counts["signed"] + counts["incremental"] <= 1.05 * values.size * (problem.passes + 16 * term_count)


@pytest.mark.parametrize("count", [1, 3, 7, 8])
def test_term_weights_average_to_one(count):
    log_moduli, offset_count = np.array([0, -9, -1e30, 3, -1, -2, 2.5, -4]), 20_000
    offsets = (np.arange(offset_count) + 0.5) / offset_count
    indices, weights = jax.jit(select_terms, static_argnums=2)(
        offsets, np.tile(log_moduli, (offset_count, 1)), count
    )
    np.testing.assert_allclose(np.bincount(np.ravel(indices), np.ravel(weights)) / offset_count, 1, rtol=0.01)
    assert (np.diff(np.sort(indices), axis=1) > 0).all()


@pytest.mark.slow
def test_sampled_energy_respects_a_custom_constraint():
    class Blockade(nk.hilbert.constraint.DiscreteHilbertConstraint):
        def __call__(self, x):
            return (x * jax.numpy.roll(x, 1, axis=-1)).sum(axis=-1) == 0

        def __hash__(self):
            return hash(type(self))

        def __eq__(self, other):
            return isinstance(other, Blockade)

    hilbert = nk.hilbert.Fock(n_max=1, N=8, constraint=Blockade())
    hamiltonian = sum(-nk.operator.spin.sigmax(hilbert, site) for site in range(8))
    basis = np.asarray(hilbert.all_states())
    matrix = -1.0 * (abs(basis[:, None] - basis).sum(axis=-1) == 1)
    model = projdsl.wrap(nk.models.RBM(), "translate(k=0)", hilbert=hilbert, G=nk.graph.Chain(8))
    plain = nk.vqs.MCState(nk.sampler.ExactSampler(hilbert), model, n_samples=64, seed=0)
    psi, rows = np.asarray(plain.to_array()), np.asarray(hilbert.states_to_numbers(plain.samples)).ravel()
    expected = (matrix @ psi)[rows] / psi[rows]
    values = compute_local_values(model, model.space, plain.variables, plain.samples, hamiltonian)
    np.testing.assert_allclose(values, expected)
    assert plain.expect(hamiltonian).mean == pytest.approx(expected.mean())


def test_operator_that_is_first_inspected_under_jit_keeps_no_tracer():
    operator = nk.operator.spin.sigmax(nk.hilbert.Spin(1 / 2, 2), 0).to_jax_operator()
    assert jax.jit(lambda: is_traceable(operator))()
    np.testing.assert_array_equal(operator.get_conn_padded(np.ones((1, 2)))[1].sum(), 1)
