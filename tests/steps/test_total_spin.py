"""`total_spin` in `lowest`, `sectors` and `dimension`, and the spin labels of levels."""

import math

import netket as nk
import numpy as np
import pytest
from exact.matrices import build_dense_matrix
from plans import build_plan_matrix, compile_spec, get_compile_error, get_system
from steps.spin_oracle import build_spin_projectors, build_spin_squared

import projdsl
from projdsl.exact import eigensolver, sectors, total_spin

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*WARNING. Initializing")

J1J2_RING = ("chain(8, neighbors=2)", "spins(1/2, sz=0)", "heisenberg(J=[1, 0.3])")
HUBBARD_RING = ("chain(6)", "fermions(2, 2)", "hubbard(U=8)")


def solve(spec, description, **options):
    built = get_system(*description)
    return projdsl.lowest(built.hamiltonian, spec, G=built.graph, **options)


def assert_labels_match_vectors(result, description):
    built = get_system(*description)
    vectors, spins = np.array([vector.to_array() for vector in result.vectors]).T, np.array(result.spins)
    np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(len(spins)), atol=1e-6)
    np.testing.assert_allclose(
        build_spin_squared(built.hilbert) @ vectors, vectors * spins * (spins + 1), atol=1e-6
    )
    return vectors


def test_nearly_degenerate_levels_get_distinct_spins():
    result = solve("translate(k=0) |> spinflip(1)", J1J2_RING, n=4)
    labels = {round(energy, 4): spin for energy, spin in zip(result.energies, result.spins, strict=True)}
    assert (labels[-5.4745], labels[-5.4723]) == (2, 0)


@pytest.mark.parametrize("use_lanczos", [False, True])
@pytest.mark.parametrize(
    ("description", "spec"),
    [
        (J1J2_RING, "translate(k=pi/2)"),
        (HUBBARD_RING, "translate(k=pi/3) |> spinflip(-1)"),
        (HUBBARD_RING, "keep(all(n < 2)) |> group(space(G), k=pi/3)"),
    ],
)
def test_spin_sectors_match_dense_projectors(description, spec, use_lanczos, monkeypatch):
    if use_lanczos:
        monkeypatch.setattr(eigensolver, "uses_dense_solver", lambda size, count: False)
    built, group_projector = get_system(*description), build_plan_matrix(compile_spec(spec, *description))
    hamiltonian = build_dense_matrix(built.hamiltonian)
    for spin, spin_projector in build_spin_projectors(built.hilbert).items():
        values, columns = np.linalg.eigh(spin_projector @ group_projector)
        span, full_spec = columns[:, values > 0.5], f"{spec} |> total_spin({spin})"
        if not span.shape[1]:
            assert "is empty" in get_compile_error(full_spec, *description).message
            continue
        result = solve(full_spec, description, n=5)
        assert result.dimension == compile_spec(full_spec, *description).dimension == span.shape[1]
        expected = np.linalg.eigvalsh(span.conj().T @ hamiltonian @ span)[:5]
        np.testing.assert_allclose(result.energies, expected, atol=1e-8)
        assert set(result.spins) == {spin}
        assert_labels_match_vectors(result, description)


@pytest.mark.parametrize("n", [3, 225])
def test_degenerate_levels_are_rotated_to_definite_spin(n):
    description = ("chain(6)", "fermions(2, 2)", "hubbard(U=0)")
    result = solve(None, description, n=n)
    vectors = assert_labels_match_vectors(result, description)
    hamiltonian = build_dense_matrix(get_system(*description).hamiltonian)
    np.testing.assert_allclose(hamiltonian @ vectors, vectors * result.energies, atol=1e-6)


def test_labels_from_subset_of_rows_match_dense(monkeypatch):
    monkeypatch.setattr(total_spin, "_MAX_FULLY_TESTED_ORBITS", 0)
    monkeypatch.setattr(total_spin, "_TESTED_RANGE_COUNT", 2)
    assert_labels_match_vectors(solve("translate(k=0)", HUBBARD_RING, n=8), HUBBARD_RING)


def test_spin_one_levels_are_labelled_without_fixed_sz():
    description = ("chain(4)", "spins(1)", "heisenberg")
    result = solve("translate(k=pi)", description, n=9)
    assert result.spins[:3] == (1, 1, 1)
    assert_labels_match_vectors(result, description)


def test_spins_is_none_unless_spin_is_conserved():
    built = get_system(*J1J2_RING)
    anisotropic = built.hamiltonian + nk.operator.LocalOperator(
        built.hilbert, np.diag([1e-3, 0, 0, 1e-3]), [2, 3]
    )
    assert projdsl.lowest(anisotropic).spins is None
    assert solve("keep(s[0] == s[1])", J1J2_RING).spins is None
    with pytest.raises(projdsl.SpecError, match="does not commute with S²"):
        projdsl.lowest(anisotropic, "total_spin(0)")


def test_marshall_sign_after_projector_matches_sign_rule():
    graph, hilbert = nk.graph.Chain(8), get_system(*J1J2_RING).hilbert
    rotated, plain = (nk.operator.Heisenberg(hilbert, graph, sign_rule=rule) for rule in (True, False))
    actual = projdsl.lowest(rotated, "translate(k=pi) |> total_spin(1) |> marshall", n=3, G=graph)
    expected = projdsl.lowest(plain, "translate(k=pi) |> total_spin(1)", n=3, G=graph)
    np.testing.assert_allclose(actual.energies, expected.energies, atol=1e-9)
    assert actual.dimension == expected.dimension
    with pytest.raises(projdsl.SpecError, match=r"total_spin\(1\) \|> marshall"):
        projdsl.lowest(rotated, "total_spin(1)")


def test_sector_rows_within_total_spin_partition_its_levels():
    built = get_system(*J1J2_RING)
    triplets = sectors(built.hamiltonian, G=built.graph, within="total_spin(1)", n=70)
    rows = sectors(built.hamiltonian, G=built.graph, n=70)
    expected = [e for row in rows for e, s in zip(row.energies, row.spins, strict=True) if s == 1]
    np.testing.assert_allclose(
        sorted(e for row in triplets for e in row.energies), sorted(expected), atol=1e-9
    )
    assert sum(row.dimension * row.degeneracy for row in triplets) == math.comb(8, 3) - math.comb(8, 2)


def test_large_sector_is_counted_but_not_wrapped():
    pipeline = compile_spec("total_spin(0)", "square(6)", "spins(1/2, sz=0)")
    assert pipeline.dimension == math.comb(36, 18) // 19
    assert pipeline.passes == math.comb(36, 18)
    with pytest.raises(projdsl.SpecError, match=r"(?s)9,075,135,300 network passes.*spin_penalty"):
        pipeline.wrap(nk.models.RBM())
