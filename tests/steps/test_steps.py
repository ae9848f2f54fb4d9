"""The stages that are not group sums, on NetKet states: parameters, costs, gradients and errors."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import oracle
import pytest
from exact.matrices import build_dense_matrix
from plans import build_plan_matrix, compile_spec, get_compile_error, get_system
from steps.spin_oracle import build_spin_projectors

import projdsl
from projdsl.exact import lanczos_fit, measure
from projdsl.steps.correlators import find_pair_orbits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(r"ignore:\s*WARNING. Initializing")]

SPINS = ("chain(6)", "spins(1/2, sz=0)", "heisenberg")
FERMIONS = ("chain(4)", "fermions(2, 2)", "hubbard(U=4)")
EVALUATED_ROW_COUNTS = []


class SignedTable(nn.Module):
    """One free complex log-amplitude for each configuration, which can count its evaluations."""

    hilbert: nk.hilbert.DiscreteHilbert
    is_counting: bool = False

    @nn.compact
    def __call__(self, x):
        if self.is_counting:
            jax.debug.callback(lambda x: EVALUATED_ROW_COUNTS.append(len(x)), x)
        with jax.ensure_compile_time_eval():
            states = oracle.list_states(self.hilbert)
        table = self.param("table", nn.initializers.normal(0.8), (self.hilbert.n_states,), complex)
        return table[(x[..., None, :] == states).all(axis=-1).argmax(axis=-1)]


def project(state, spec, description):
    built = get_system(*description)
    return projdsl.project(state, spec, G=built.graph, hamiltonian=built.hamiltonian)


def build_summed_state(description):
    hilbert = get_system(*description).hilbert
    return nk.vqs.FullSumState(hilbert, SignedTable(hilbert), seed=0)


def compute_best_energy(u, v, hamiltonian):
    """Return the lowest energy of the real combinations of u and v."""
    span = np.array([u, v]).T
    overlaps, energies = (span.conj().T @ span).real, (span.conj().T @ hamiltonian @ span).real
    return np.linalg.eigvals(np.linalg.solve(overlaps, energies)).real.min()


def test_project_sets_alpha_of_lowest_energy():
    before = "keep(sum(n_up * n_dn) < 2) |> translate(k=pi)"
    built, state = get_system(*FERMIONS), build_summed_state(FERMIONS)
    double_occupancies = np.prod(np.split(oracle.list_states(built.hilbert), 2, axis=1), axis=0).sum(axis=1)
    hamiltonian = build_dense_matrix(built.hamiltonian) * (double_occupancies < 2)[:, None]
    psi = build_plan_matrix(compile_spec(before, *FERMIONS)) @ state.to_array()
    for spec, factor in [("lanczos", 1), ("lanczos |> gutzwiller(1)", np.exp(-double_occupancies))]:
        stepped = project(state, f"{before} |> {spec}", FERMIONS)
        expected = compute_best_energy(factor * psi, factor * (hamiltonian @ psi), hamiltonian)
        assert measure(stepped, built.hamiltonian).energy == pytest.approx(expected, abs=1e-9)
        assert np.vdot(stepped.to_array(), hamiltonian @ stepped.to_array()) == pytest.approx(expected)


def test_sampled_fit_covers_zeros_of_input_state(monkeypatch):
    monkeypatch.setattr(lanczos_fit, "MAX_SUMMED_STATES", 0)
    built = get_system(*SPINS)
    hamiltonian = build_dense_matrix(built.hamiltonian)
    psi = np.linalg.eigh(hamiltonian)[1][:, 0]
    psi = np.where(np.arange(len(psi)) % 3 == 0, 1e-30, psi)
    sampler = nk.sampler.MetropolisExchange(built.hilbert, graph=built.graph, n_chains=256)
    variables = {"params": {"table": np.log(psi + 0j)}}
    state = nk.vqs.MCState(sampler, SignedTable(built.hilbert), variables=variables, n_samples=4096, seed=0)
    stepped = project(state, "lanczos", SPINS)
    start, best = (
        psi @ hamiltonian @ psi / (psi @ psi),
        compute_best_energy(psi, hamiltonian @ psi, hamiltonian),
    )
    energy, sampled = measure(stepped, built.hamiltonian).energy, stepped.expect(built.hamiltonian)
    assert best - 1e-9 <= energy <= best + 0.02 * (start - best)
    assert abs(sampled.mean - energy) < 4 * sampled.error_of_mean


def test_lanczos_evaluates_each_orbit_once():
    built = get_system(*SPINS)
    model = compile_spec("translate |> spinflip(-1) |> lanczos(0.1)", *SPINS).wrap(
        SignedTable(built.hilbert, True)
    )
    variables = {"params": {"alpha": 0.1, "base": {"base": {"base": {"table": np.arange(20) / 9 + 0j}}}}}
    EVALUATED_ROW_COUNTS.clear()
    jax.block_until_ready(model.apply(variables, np.tile(oracle.list_states(built.hilbert), (100, 1))))
    jax.effects_barrier()
    assert 0 < sum(EVALUATED_ROW_COUNTS) < 2000 * 12 * 4 / 10


def test_gradient_of_step_parameters_matches_finite_differences():
    built = get_system(*FERMIONS)
    spec = "translate(k=pi) |> total_spin(0) |> gutzwiller(0.3) |> jastrow |> conjugation |> lanczos(-0.05)"
    state = project(build_summed_state(FERMIONS), spec, FERMIONS)
    parameters, unravel = jax.flatten_util.ravel_pytree(collect_step_parameters(state.parameters))
    gradient = collect_step_parameters(state.expect_and_grad(built.hamiltonian)[1])
    direction, start = np.random.default_rng(0).normal(size=len(parameters)), state.parameters

    def compute_energy(distance):
        state.parameters = replace_step_parameters(start, unravel(parameters + distance * direction))
        return state.expect(built.hamiltonian).mean.real

    slope = jax.flatten_util.ravel_pytree(gradient)[0] @ direction
    assert slope == pytest.approx((compute_energy(1e-6) - compute_energy(-1e-6)) / 2e-6, rel=1e-6)


def collect_step_parameters(tree):
    if "base" not in tree:
        return {}
    return {name: jnp.real(tree[name]) for name in tree if name != "base"} | collect_step_parameters(
        tree["base"]
    )


def replace_step_parameters(tree, values):
    if "base" not in tree:
        return tree
    return {
        name: replace_step_parameters(tree[name], values) if name == "base" else values[name] for name in tree
    }


@pytest.mark.parametrize(
    ("spec", "description", "expected"),
    [
        ("jastrow", SPINS, 15),
        ("translate |> jastrow", SPINS, 3),
        ("translate(k=pi) |> jastrow", FERMIONS, 3 + 3 + 4),
        ("translate(k=pi) |> spinflip(1) |> jastrow", FERMIONS, 3 + 3),
        ("translate(k=pi) |> total_spin(0) |> jastrow", FERMIONS, 3),
        ("group(generated(element(flip=[0, 1]))) |> jastrow", ("chain(4)", "spins(1/2)"), 2),
    ],
)
def test_jastrow_has_one_parameter_per_pair_orbit(spec, description, expected):
    assert find_pair_orbits(compile_spec(spec, *description).plan.final_subspace).orbit_count == expected


@pytest.mark.parametrize("spec", ["conjugation(-1)", "total_spin(1)"])
def test_annihilating_stage_raises(spec):
    hilbert = get_system(*SPINS).hilbert
    variables = {"params": {"table": np.full(hilbert.n_states, 1j * np.pi)}}
    with pytest.raises(projdsl.SpecError, match="annihilates this state"):
        project(nk.vqs.FullSumState(hilbert, SignedTable(hilbert), variables=variables), spec, SPINS)


@pytest.mark.parametrize(
    ("spec", "description", "message"),
    [
        ("lanczos", SPINS[:2], "needs a Hamiltonian"),
        ("group(generated([1, 0, 2, 3, 4, 5])) |> lanczos", SPINS, "not a symmetry of the Hamiltonian"),
        ("gutzwiller", SPINS, "acts on spin-1/2 fermions"),
        ("total_spin(1/2)", SPINS, "S runs from 0 to 3"),
        ("total_spin(0)", ("chain(4)", "spins(1/2)"), "with fixed Sz"),
        ("total_spin(0)", ("chain(4)", "spins(1, sz=0)"), "acts on spins 1/2"),
        ("total_spin(0) |> total_spin(1)", SPINS, "is empty"),
        ("total_spin(0) |> jastrow", SPINS, "Put jastrow before total_spin"),
        ("total_spin(0) |> keep(s[0] == s[1])", SPINS, "does not commute with S²"),
        ("total_spin(0) |> canon(translations(G))", SPINS, "Put canon first"),
        ("translate(k=pi/3) |> conjugation", SPINS, "complex characters"),
        ("conjugation |> translate(k=pi/3)", SPINS, "complex characters"),
        ("conjugation(2)", SPINS, "eigenvalues are 1 and -1"),
        ("conjugation", ("chain(5)", "fermions(2)", "tv(V=2, twist=0.7)"), "complex matrix elements"),
    ],
)
def test_invalid_pipeline_raises_with_cause(spec, description, message):
    assert message in str(get_compile_error(spec, *description))


def test_gutzwiller_rejects_symmetry_that_changes_double_occupancy():
    hilbert = nk.hilbert.SpinOrbitalFermions(4, s=1 / 2)
    error = get_compile_error("particlehole |> gutzwiller", hilbert=hilbert, G=nk.graph.Chain(4))
    assert "changes the number of doubly occupied sites" in str(error)


@pytest.mark.parametrize("system", [SPINS, FERMIONS])
def test_weight_of_a_total_spin_matches_the_dense_projector(system):
    state, graph = build_summed_state(system), get_system(*system).graph
    projector = build_spin_projectors(state.hilbert)[1] @ oracle.build_momentum_projector(
        state.hilbert, graph
    )
    psi = np.asarray(state.to_array())
    expected = np.vdot(psi, projector @ psi).real
    actual = projdsl.weight(state, "translate(k=0) |> total_spin(1)", G=graph)
    assert actual.mean == pytest.approx(expected)


def test_weight_follows_a_phase_after_total_spin_and_ignores_jastrow():
    state, graph = build_summed_state(SPINS), get_system(*SPINS).graph
    signs = oracle.build_marshall_sign(state.hilbert, oracle.compute_sublattice_signs(graph))
    psi = signs @ np.asarray(state.to_array())
    expected = np.vdot(psi, build_spin_projectors(state.hilbert)[0] @ psi).real
    assert projdsl.weight(state, "jastrow |> total_spin(0) |> marshall", G=graph).mean == pytest.approx(
        expected
    )


def test_weight_rejects_conjugation():
    with pytest.raises(projdsl.SpecError, match="has no linear projector"):
        projdsl.weight(build_summed_state(SPINS), "conjugation(1)")
