"""The built-in Hamiltonian terms and their sums, against Kronecker products built here."""

from functools import reduce

import netket as nk
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import eigsh

import projdsl
from projdsl.language import System, build_system, check_expression, evaluate_expression
from projdsl.language.registry import REGISTRY

PAULI = {"x": np.array([[0, 1], [1, 0]]), "y": np.array([[0, -1j], [1j, 0]]), "z": np.diag([1, -1])}
RING_BONDS = [(0, 1), (1, 2), (2, 3), (3, 0)]
DIAGONAL_BONDS = [(0, 2), (1, 3)]


def embed_matrices(matrices, mode_count):
    """Return the Kronecker product of `matrices[mode]`, with identities on the other modes."""
    identity = np.eye(len(next(iter(matrices.values()))))
    return reduce(
        sparse.kron, [sparse.csr_array(matrices.get(m, identity)) for m in range(mode_count)]
    ).tocsr()


def build_annihilators(mode_count):
    """Return the Jordan-Wigner annihilation operator of each mode."""
    lowering = np.array([[0, 1], [0, 0]])
    strings = [dict.fromkeys(range(mode), PAULI["z"]) | {mode: lowering} for mode in range(mode_count)]
    return [embed_matrices(string, mode_count) for string in strings]


def read_matrix(operator):
    """Return the sparse matrix of `operator`, without the compilations of `to_sparse`."""
    states = np.asarray(operator.hilbert.all_states())
    connected, elements = map(np.asarray, operator.get_conn_padded(states))
    rows, slots = np.nonzero(elements)
    indices = {state.tobytes(): index for index, state in enumerate(states)}
    columns = [indices[state.tobytes()] for state in connected[rows, slots].astype(states.dtype)]
    return sparse.csr_array((elements[rows, slots], (rows, columns)), shape=(len(states),) * 2)


def assert_matrix_equal(system, expected, local_values, is_kept=None):
    """Compare with `expected` on the states of the space. `local_values` is the oracle's local basis."""
    states = np.asarray(system.hilbert.all_states())
    digits = (states[..., None] == np.array(local_values)).argmax(-1)
    rows = digits @ len(local_values) ** np.arange(states.shape[1])[::-1]
    kept = np.ones(len(rows), bool) if is_kept is None else is_kept(states)
    actual = read_matrix(system.hamiltonian).toarray()
    np.testing.assert_allclose(
        actual[kept][:, kept], expected.toarray()[rows[kept]][:, rows[kept]], atol=1e-12
    )
    assert not actual[kept][:, ~kept].any()
    np.testing.assert_allclose(actual, actual.conj().T, atol=1e-12)


@pytest.fixture(scope="module")
def electrons():
    """The operators of four sites. NetKet stores the down modes first."""
    c = build_annihilators(8)
    c_dn, c_up = c[:4], c[4:]
    n_dn, n_up = [a.T @ a for a in c_dn], [a.T @ a for a in c_up]

    def build_hopping(bonds):
        return sum(a[i].T @ a[j] + a[j].T @ a[i] for a in (c_dn, c_up) for i, j in bonds)

    def build_spin(site, axis):
        spinor = (c_up[site], c_dn[site])
        return sum(PAULI[axis][a, b] / 2 * spinor[a].T @ spinor[b] for a in (0, 1) for b in (0, 1))

    return n_up, n_dn, build_hopping, build_spin


def test_extended_hubbard_with_second_neighbours_and_chemical_potential(electrons):
    n_up, n_dn, build_hopping, _ = electrons
    n = [up + down for up, down in zip(n_up, n_dn, strict=True)]
    expected = -build_hopping(RING_BONDS) + 0.25 * build_hopping(DIAGONAL_BONDS) - 0.3 * sum(n)
    expected += 8 * sum(n_up[i] @ n_dn[i] for i in range(4)) + 0.7 * sum(n[i] @ n[j] for i, j in RING_BONDS)
    text = "hubbard(U=8, t=[1, -0.25], V=0.7) + chemical(0.3)"
    assert_matrix_equal(build_system("chain(4, neighbors=2)", "fermions(2, 1)", text), expected, [0, 1])


def test_tj_plus_field_matches_oracle_and_has_no_double_occupancy_at_low_energy(electrons):
    n_up, n_dn, build_hopping, build_spin = electrons
    expected = -build_hopping(RING_BONDS) - 0.1 * 2 * sum(build_spin(site, "z") for site in range(4))
    for i, j in RING_BONDS:
        exchange = sum(build_spin(i, axis) @ build_spin(j, axis) for axis in "xyz")
        expected += 0.4 * (exchange - (n_up[i] + n_dn[i]) @ (n_up[j] + n_dn[j]) / 4)

    def is_singly_occupied(states):
        return ~(states[:, :4] * states[:, 4:]).any(axis=1)

    system = build_system("chain(4)", "fermions(2, 1)", "tj(J=0.4) + 0.1 * field(hz=1)")
    assert_matrix_equal(system, expected, [0, 1], is_singly_occupied)
    ground_state = np.linalg.eigh(read_matrix(system.hamiltonian).toarray())[1][:, 0]
    assert np.linalg.norm(ground_state[is_singly_occupied(system.hilbert.all_states())]) == pytest.approx(1)


def test_transverse_field_on_fermions(electrons):
    *_, build_spin = electrons
    system = System(nk.graph.Chain(4), nk.hilbert.SpinOrbitalFermions(4, 1 / 2, n_fermions=2))
    operator = evaluate_expression("field(1, 2, 3)", "hamiltonian", system)
    expected = -2 * sum(h * build_spin(site, axis) for site in range(4) for h, axis in enumerate("xyz", 1))
    assert_matrix_equal(System(None, system.hilbert, operator), expected, [0, 1])


def test_kitaev_heisenberg_model_in_a_field():
    text = "kitaev([1, 2, 3]) - heisenberg / 4 + -field(0.1, 0.2, 0.3) * 2"
    system = build_system("honeycomb(2)", "spins(1/2)", text)
    expected = 0.2 * sum(
        h * embed_matrices({i: PAULI[a]}, 8) for i in range(8) for h, a in enumerate("xyz", 1)
    )
    for x, y in np.ndindex(2, 2):
        # Site 1 of a cell is at 30° from site 0 of that cell, and bonds to site 0 of two other cells.
        cells = {"x": (x, y), "y": ((x + 1) % 2, y), "z": (x, (y + 1) % 2)}
        for coupling, (axis, cell) in enumerate(cells.items(), 1):
            i, j = 4 * x + 2 * y + 1, 4 * cell[0] + 2 * cell[1]
            products = {a: embed_matrices({i: PAULI[a], j: PAULI[a]}, 8) for a in "xyz"}
            expected += coupling * products[axis] - sum(products.values()) / 4
    assert_matrix_equal(system, expected, [1, -1])


@pytest.mark.parametrize(("space", "values"), [("qubits", [0, 1]), ("spins(1/2)", [-1, 1])])
def test_rydberg_chain(space, values):
    n = [embed_matrices({site: np.diag([0, 1])}, 4) for site in range(4)]
    expected = 0.5 * sum(embed_matrices({site: PAULI["x"]}, 4) for site in range(4)) - 2 * sum(n)
    expected += 3 * sum(n[i] @ n[j] for i, j in RING_BONDS) + sum(n[i] @ n[j] for i, j in DIAGONAL_BONDS)
    system = build_system("chain(4, neighbors=2)", space, "rydberg(omega=1, delta=2, V=[3, 1])")
    assert_matrix_equal(system, expected, values)


def test_extended_bose_hubbard_with_chemical_potential():
    b = [embed_matrices({site: np.diag(np.sqrt([1, 2]), 1)}, 4) for site in range(4)]
    n = [a.T @ a for a in b]
    expected = sum(2 * (m @ m - m) - 0.3 * m for m in n)
    expected += sum(0.7 * n[i] @ n[j] - b[i].T @ b[j] - b[j].T @ b[i] for i, j in RING_BONDS)
    system = build_system("chain(4)", "bosons(n_max=2)", "hubbard(U=4, V=0.7) + chemical(mu=0.3)")
    assert_matrix_equal(system, expected, [0, 1, 2])


@pytest.mark.parametrize("space", ["fermions(2, 1)", "spins(1/2, sz=0)"])
def test_zero_term_leaves_a_sum_unchanged(space):
    term = "heisenberg" if "spins" in space else "hubbard(U=2)"
    plain, extended = (
        build_system("chain(4)", space, term + end).hamiltonian for end in ("", "+ field(hz=0)")
    )
    assert extended.dtype == plain.dtype == np.float64
    assert len(extended.operators) == len(plain.operators)


@pytest.mark.parametrize(
    ("lattice", "space", "text", "message"),
    [
        ("chain(4)", "spins(1/2, sz=0)", "field(hx=1)", "without a fixed Sz"),
        ("chain(4)", "fermions(2, 2)", "field(hy=1)", "without a fixed Sz"),
        ("honeycomb(2)", "spins(1/2, sz=0)", "kitaev", "without a fixed Sz"),
        ("triangular(3)", "spins(1/2)", "kitaev", "needs a honeycomb"),
        ("chain(4)", "spins(1/2)", "kitaev", "needs a honeycomb"),
        ("honeycomb(2)", "spins(1/2)", "kitaev([1, 2])", "one number or three"),
        ("chain(4)", "fermions(3, 2)", "tj(J=1)", "at most one fermion"),
        ("chain(4)", "spins(1)", "rydberg", "two states"),
        ("chain(4)", "spins(1/2)", "chemical(1)", "fermions, qubits"),
        ("chain(4)", "spins(1/2)", "1j * ising", "must be a real number"),
        ("chain(4)", "spins(1/2)", "ising * ising", "not defined"),
        ("chain(4)", "spins(1/2)", "ising / 0", "division by zero"),
        ("chain(4)", "spins(1/2)", "1 + 2", "not a hamiltonian"),
        ("chain(4)", "spins(1/2)", "field", "every coupling"),
        ("chain(4)", "fermions(2)", "tv - tv", "every coupling"),
    ],
)
def test_invalid_hamiltonian_raises_with_cause(lattice, space, text, message):
    with pytest.raises(projdsl.SpecError, match=message):
        build_system(lattice, space, text)


@pytest.mark.parametrize(
    ("text", "underlined"),
    [
        ("let J = 0.5; -ising + (1 - J) * (field(hz=1) - heisenberg) / 2", None),
        ("ising + 0.1 * feild(hz=1)", "feild"),
        ("ising + translate", "translate"),
        ("ising + 1", "1"),
        ("2 * field(h=1)", "h"),
        ("J * ising", "J"),
        ("ising ** 2", "ising ** 2"),
    ],
)
def test_static_check_of_hamiltonian_arithmetic(text, underlined):
    errors = check_expression(text, "hamiltonian")
    assert [error.span.text for error in errors] == ([underlined] if underlined else [])


def test_plugin_lattice_and_hamiltonian_give_the_shastry_sutherland_dimer_energy():
    def shastry_sutherland(width: int, height: int):
        def get_site(x, y):
            return x % width * height + y % height

        cells = list(np.ndindex(width, height))
        edges = [(get_site(x, y), get_site(x + dx, y + 1 - dx), 0) for x, y in cells for dx in (0, 1)]
        edges += [(get_site(x, y), get_site(x + 1, y + 1), 1) for x, y in cells if x % 2 == y % 2 == 0]
        edges += [(get_site(x + 1, y), get_site(x, y + 1), 1) for x, y in cells if x % 2 == y % 2 == 1]
        return nk.graph.Graph(edges)

    def dimers(system, J: float = 1):
        return nk.operator.Heisenberg(system.hilbert, system.graph, J=[0, J], sign_rule=[False, False])

    with REGISTRY.isolate_user_entries():
        projdsl.lattice(shastry_sutherland)
        projdsl.hamiltonian(dimers)
        system = build_system(
            "shastry_sutherland(4, 4)", "spins(1/2, sz=0)", "dimers(J=2) / 2 + heisenberg(0.5)"
        )
        assert "J must be a real number" in str(check_expression("dimers(J=true)", "hamiltonian")[0])
    assert eigsh(read_matrix(system.hamiltonian), 1, which="SA")[0][0] == pytest.approx(-3 * 8)
