"""Projection of neuraLQX's own states, on its own graphs and Hilbert spaces."""

import itertools

import flax
import jax
import netket as nk
import numpy as np
import pytest

import projdsl
from projdsl.vqs.netket_internals import set_samples

nqx = pytest.importorskip("neuralqx")
solver_module = pytest.importorskip("neuralqx.solver.solver")

SPEC = "novac |> group(aut(G))"


@pytest.fixture(scope="module")
def k5():
    return nqx.graph.K5Graph()


@pytest.fixture(scope="module")
def theta():
    """Two vertices joined by an edge and by two paths of opposite orientation."""
    return nqx.graph.Graph([(0, 1, 0), (0, 2, 0), (2, 1, 0), (1, 3, 0), (3, 0, 0)])


@pytest.fixture(scope="module")
def bundle():
    """Two vertices joined by three parallel edges."""
    return nqx.graph.Graph([(0, 1, 0), (0, 1, 1), (0, 1, 2)])


def create_hilbert(graph, copies=1, cutoff=1, invariant=False):
    options = {"is_gauge_invariant": True, "auto_constraint": True} if invariant else {}
    return nqx.hilbert.u1.HilbertU1(graph, cutoff, gauge_dimensions=copies, **options)


def create_state(hilbert, sampler=None):
    sampler = sampler or nk.sampler.MetropolisLocal(hilbert.hilbert_netket, n_chains=16)
    initializer = jax.nn.initializers.normal(0.3)
    model = nk.models.RBM(
        kernel_init=initializer, hidden_bias_init=initializer, visible_bias_init=initializer
    )
    return nqx.vqs.MCState(sampler, model, n_samples=64, n_discard_per_chain=0, seed=0, sampler_seed=0)


def enumerate_edge_actions(graph):
    """Yield each automorphism as a signed permutation matrix of the edge charges, by exhaustive search."""
    edges = list(graph.edges)
    vertices = sorted({vertex for edge in edges for vertex in edge[:2]})
    for order in itertools.permutations(vertices):
        image = dict(zip(vertices, order, strict=True))
        choices = [[f for f in edges if {f[0], f[1]} == {image[e[0]], image[e[1]]}] for e in edges]
        for targets in itertools.product(*choices):
            if len(set(targets)) == len(edges):
                matrix = np.zeros((len(edges),) * 2, int)
                for e, f in zip(edges, targets, strict=True):
                    matrix[graph.edge_to_index(f), graph.edge_to_index(e)] = 1 if f[0] == image[e[0]] else -1
                yield matrix


def compute_net_charges(graph, x):
    charges = np.asarray(x).reshape(len(x), -1, len(graph.edges))
    vertices = {vertex for edge in graph.edges for vertex in edge[:2]}
    totals = [
        sum(charges[..., graph.edge_to_index(e)] * ((e[0] == v) - (e[1] == v)) for e in graph.edges)
        for v in vertices
    ]
    return np.concatenate(totals, axis=1)


def compute_reference_amplitudes(state, graph, x):
    charges = np.asarray(x).reshape(len(x), -1, len(graph.edges))
    images = np.array([charges @ matrix for matrix in enumerate_edge_actions(graph)], x.dtype).reshape(
        -1, x.shape[1]
    )
    return (np.exp(state.log_value(images)) * images.any(axis=1)).reshape(-1, len(x)).mean(axis=0)


def test_k5_site_order_differs_from_edge_order(k5):
    """The other K5 tests distinguish the two orders only if they differ."""
    assert [k5.edge_to_index(edge) for edge in k5.edges] != list(range(10))


@pytest.mark.parametrize(("name", "copies", "order"), [("theta", 1, 4), ("bundle", 2, 12)])
def test_amplitudes_equal_the_dense_projector(name, copies, order, request):
    graph = request.getfixturevalue(name)
    bare = create_state(create_hilbert(graph, copies))
    basis = np.asarray(bare.hilbert.all_states())
    actions = list(enumerate_edge_actions(graph))
    assert len(actions) == order
    dense = np.zeros((len(basis),) * 2)
    for matrix in actions:
        images = (basis @ np.kron(np.eye(copies), matrix).T).astype(basis.dtype)
        dense[bare.hilbert.states_to_numbers(images), np.arange(len(basis))] += 1 / order
    expected = dense @ (np.exp(bare.log_value(basis)) * basis.any(axis=1))

    state = projdsl.project(bare, SPEC, G=graph)
    assert isinstance(state, nqx.vqs.MCState)
    np.testing.assert_allclose(np.exp(state.log_value(basis)), expected, atol=1e-12)
    np.testing.assert_allclose(state.to_array(), expected / np.linalg.norm(expected), atol=1e-12)


@pytest.fixture(scope="module")
def k5_states(k5):
    hilbert = create_hilbert(k5, copies=3)
    bare = create_state(hilbert)
    return hilbert, bare, projdsl.project(bare, SPEC, G=k5)


def test_k5_amplitudes_follow_its_site_order_and_orientation(k5, k5_states):
    _, bare, state = k5_states
    x = np.asarray(state.samples).reshape(-1, 30)[:8]
    assert state.passes == 120
    np.testing.assert_allclose(
        np.exp(state.log_value(x)), compute_reference_amplitudes(bare, k5, x), rtol=1e-10
    )


@pytest.mark.parametrize(("name", "cutoff"), [("k5", 1), ("theta", 2)])
def test_gauss_support_equals_gauge_invariant_space(name, cutoff, request):
    graph, modulus = request.getfixturevalue(name), 2 * cutoff + 1
    expected = np.asarray(create_hilbert(graph, cutoff=cutoff, invariant=True).hilbert_netket.all_states())
    assert not (compute_net_charges(graph, expected) % modulus).any()
    assert compute_net_charges(graph, expected).any(), "the law holds only modulo 2·cutoff + 1"

    state = projdsl.project(
        create_state(create_hilbert(graph, cutoff=cutoff)), f"gauss(mod={modulus})", G=graph
    )
    assert state.pipeline.dimension == len(expected)
    assert (state.log_value(expected).real > -100).all()
    assert not (compute_net_charges(graph, state.samples.reshape(-1, expected.shape[1])) % modulus).any()


def test_projection_preserves_gauge_invariant_space(k5):
    hilbert = create_hilbert(k5, invariant=True)
    sampler = nqx.samplers.Sampler("u1 gauge sampler", number_of_chains=16).build(hilbert.hilbert_netket)[0]
    bare = create_state(hilbert, sampler)
    state = projdsl.project(bare, SPEC, G=k5)
    x = np.asarray(state.samples).reshape(-1, 10)
    assert x.any(axis=1).all() and len(np.unique(x, axis=0)) > 16
    assert not (compute_net_charges(k5, x) % 3).any()
    np.testing.assert_allclose(
        np.exp(state.log_value(x)), compute_reference_amplitudes(bare, k5, x), rtol=1e-10
    )
    with pytest.raises(projdsl.SpecError):
        projdsl.project(bare, "group(aut(G, signed=false))", G=k5)


@pytest.mark.parametrize("uses_jax", [True, False])
def test_operator_list_matches_plain_state(theta, uses_jax):
    hilbert = create_hilbert(theta)
    model = nqx.lqx.LqxWCL(hilbert, nqx.gauge_groups.u1.U1GaugeGroup(hilbert), spacetime_dimensions=3)
    operator = model.curvature_constraint(jax=uses_jax)
    bare = create_state(hilbert)
    state = projdsl.project(bare, SPEC, G=theta)
    plain_model = projdsl.wrap(bare.model, SPEC, hilbert=bare.hilbert, G=theta, optimise=False)
    plain = nqx.vqs.MCState(bare.sampler, plain_model, variables=state.variables, n_samples=64)
    set_samples(plain, state.samples)

    energy, gradient = state.expect_and_grad([operator])  # a list, as its driver passes
    plain_energy, plain_gradient = plain.expect_and_grad([operator])
    assert plain_energy.variance > 1e-3
    np.testing.assert_allclose([energy.mean, state.expect(operator).mean], plain_energy.mean, rtol=1e-10)
    for actual, expected in zip(jax.tree.leaves(gradient), jax.tree.leaves(plain_gradient), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_unwrap_returns_neuralqx_state(k5_states):
    _, bare, state = k5_states
    network = projdsl.unwrap(state)
    assert type(network) is nqx.vqs.MCState
    assert type(network.sampler) is nk.sampler.MetropolisSampler
    x = state.samples.reshape(-1, 30)
    np.testing.assert_array_equal(network.log_value(x), bare.log_value(x))
    np.testing.assert_array_equal(
        state.parameters["base"]["base"]["visible_bias"], bare.parameters["visible_bias"]
    )


class Raising(nqx.operators.types.ComputationalOperator):
    """Returns matrix columns: A|n⟩ = exp(0.4i)|n + e₀⟩ + 0.5|n⟩, with the charge of edge 0 modulo 3."""

    is_hermitian, dtype = False, np.complex128
    ELEMENTS, SHIFTS = np.array([np.exp(0.4j), 0.5]), (1, 0)

    def get_conn_padded(self, x):
        columns = np.repeat(np.asarray(x)[..., None, :], len(self.SHIFTS), axis=-2)
        columns[..., 0] = (columns[..., 0] + self.SHIFTS + 1) % 3 - 1
        return columns, np.broadcast_to(self.ELEMENTS, columns.shape[:-1])

    _get_conn_padded_kernel = get_conn_padded

    def build_matrix(self):
        basis = np.asarray(self.hilbert.all_states())
        columns, elements = self.get_conn_padded(basis)
        matrix = np.zeros((len(basis),) * 2, complex)
        matrix[self.hilbert.states_to_numbers(columns), np.arange(len(basis))[:, None]] = elements
        return matrix


class FluxHopping(Raising):
    is_hermitian = True
    ELEMENTS, SHIFTS = np.exp([0.4j, -0.4j]), (1, -1)


@pytest.fixture
def complex_state(bundle, table, random_vector):
    hilbert = create_hilbert(bundle).hilbert_netket
    network = table(hilbert, random_vector(hilbert))
    return nqx.vqs.MCState(nk.sampler.ExactSampler(hilbert), **network, n_samples=2**17, seed=0)


def test_ket_action_operators_and_lists_equal_dense_values_under_novac(complex_state):
    state = projdsl.project(complex_state, "novac")
    raising, hopping = Raising(state.hilbert), FluxHopping(state.hilbert)
    squared, penalty = nk.operator.Squared(raising), nqx.operators.PenaltyCost(hopping, 2.0)
    # neuraLQX defines Squared of a ket-action operator A as A A†.
    matrices = [raising.build_matrix(), 2 * hopping.build_matrix()]
    matrices.append(matrices[0] @ matrices[0].conj().T)
    psi = np.asarray(state.to_array())
    for operator, matrix in zip((raising, penalty, squared), matrices, strict=True):
        stats = state.expect(operator)
        assert abs(stats.mean - np.vdot(psi, matrix @ psi)) < 4 * stats.error_of_mean < 0.05
        assert nqx.vqs.expect(state, [operator], None).mean == pytest.approx(stats.mean)

    total = matrices[1] + matrices[2]
    energy = np.vdot(psi, total @ psi)
    stats, gradient = state.expect_and_grad([penalty, squared])
    assert abs(stats.mean - energy) < 4 * stats.error_of_mean
    expected = 2 * psi.conj() * (total @ psi - energy * psi)
    actual = gradient["base"]["logs"][
        state.model.base.compute_indices(np.asarray(state.hilbert.all_states()))
    ]
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_squared_without_adjoint_raises_under_keep(complex_state):
    state = projdsl.project(complex_state, "keep(s[0] != 1)")
    with pytest.raises(projdsl.SpecError, match="has no adjoint"):
        state.expect(nk.operator.Squared(Raising(state.hilbert)))


@pytest.mark.parametrize("route", ["wrapped network", "assigned state"])
def test_solver_trains_projected_state(theta, tmp_path, monkeypatch, route):
    hilbert = create_hilbert(theta)
    model = nqx.lqx.LqxWCL(hilbert, nqx.gauge_groups.u1.U1GaugeGroup(hilbert), spacetime_dimensions=3)
    model.initialize_constraint()
    solver = nqx.solver.Solver(model, str(tmp_path), seed=0)
    monkeypatch.setattr(solver, "plot_results", lambda **_: None)
    solver.set_sampler(sampler_type="Metropolis Local", number_of_chains=16, number_of_samples=64)
    solver.set_optimizer("Adam", use_sr=False, learning_rate=0.01)
    network = create_state(hilbert).model
    if route == "wrapped network":
        solver.set_network(projdsl.wrap(network, SPEC, hilbert=hilbert, G=theta))
        solver.run(2, silent_print=True)
    else:
        solver.set_network(network)
        solver.initialize_vmc()
        solver._variational_state = projdsl.project(solver.variational_state, SPEC, G=theta)
        solver.continue_simulation(n_iters=2, silent_print=True)
    state = solver.variational_state
    assert (state.passes, type(state.sampler), solver.vmc_driver.step_count) == (4, projdsl.OrbitSampler, 2)

    checkpoint = next(tmp_path.rglob("*.mpack"))
    plain = nqx.vqs.MCState(solver.sampler, state.model, n_samples=64, seed=1)
    plain = solver_module.deserialize_MCState(plain, solver_module.load_from_file(str(checkpoint), raw=True))
    for restored in (
        solver.import_state(str(checkpoint)),
        flax.serialization.from_bytes(state, flax.serialization.to_bytes(plain)),
    ):
        np.testing.assert_array_equal(restored.to_array(), state.to_array())
