"""The lattice, Hamiltonian, network and sampling rule of each row, in NetKet alone."""

import itertools
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from speed import common
from speed.rows import Job, System

type Variables = dict[str, Any]

K5_EDGES = list(itertools.combinations(range(5), 2))
U1_COPY_COUNT = 3


class UserSlater(nn.Module):
    """Evaluates the parameters of a `SlaterBackflow` or a `JastrowSlater`. It cannot initialise them."""

    def __call__(self, occupations: jax.Array) -> jax.Array:
        parameters = flatten_dict(self.variables["params"], sep="/")
        evaluate = jnp.vectorize(lambda x: common.evaluate_slater(parameters, x), signature="(m)->(),()")
        sign, log_modulus = evaluate(occupations)
        return jax.lax.complex(log_modulus, jnp.where(sign < 0, jnp.pi, 0).astype(log_modulus.dtype))


@dataclass(frozen=True)
class Problem:
    """A system as NetKet objects. `mode` is the Jacobian mode of `VMC_SR`."""

    graph: Any
    hamiltonian: nk.operator.DiscreteJaxOperator
    model: nn.Module
    rule: nk.sampler.rules.MetropolisRule
    mode: str = "real"

    @property
    def hilbert(self) -> nk.hilbert.DiscreteHilbert:
        return self.hamiltonian.hilbert

    def create_state(
        self, variables: Variables | None, chain_count: int, state_class: type = nk.vqs.MCState
    ) -> nk.vqs.MCState:
        """Return an unprojected state that draws one sample from each of `chain_count` chains."""
        sampler = nk.sampler.MetropolisSampler(self.hilbert, self.rule, n_chains=chain_count)
        settings = {"n_samples": chain_count, "n_discard_per_chain": 0, "seed": 0, "sampler_seed": 1}
        return state_class(sampler, self.model, variables=variables, **settings)


def convert_to_variables(parameters: common.Parameters) -> Variables:
    """Return `parameters` as Flax variables."""
    # A computed array is on NetKet's mesh, which FullSumState requires.
    return jax.tree.map(lambda leaf: leaf + 0, {"params": unflatten_dict(parameters, sep="/")})


def _build_hubbard(system: System, uses_library_model: bool) -> Problem:
    graph = nk.graph.Grid(system.extent, pbc=True)
    counts = (system.electron_count,) * 2
    hilbert = nk.hilbert.SpinOrbitalFermions(graph.n_nodes, s=1 / 2, n_fermions_per_spin=counts)
    model = UserSlater()
    if uses_library_model:
        from projdsl.models import JastrowSlater, SlaterBackflow

        is_backflow = system.network == "backflow"
        model = SlaterBackflow(hilbert, width=system.width) if is_backflow else JastrowSlater(hilbert)
    hamiltonian = nk.operator.FermiHubbardJax(hilbert, graph, t=1.0, U=common.HUBBARD_U)
    return Problem(graph, hamiltonian, model, nk.sampler.rules.FermionHopRule(hilbert, graph=graph))


def _build_heisenberg(system: System) -> Problem:
    length, couplings = system.extent[0], list(system.couplings)
    graph, bonds = nk.graph.Square(length), nk.graph.Square(length, max_neighbor_order=len(couplings))
    hilbert = nk.hilbert.Spin(1 / 2, graph.n_nodes, total_sz=0)
    signs = [True, False][: len(couplings)]
    hamiltonian = nk.operator.Heisenberg(hilbert, bonds, J=couplings, sign_rule=signs).to_jax_operator()
    match system.network:
        case "complex_rbm":
            model = nk.models.RBM(param_dtype=complex)
        case "peaked_rbm":
            model = nk.models.RBM(kernel_init=nn.initializers.normal(0.03))
        case "rbm_symm":  # SR diverges from the default initialisation on 100 sites
            model = nk.models.RBMSymm(graph.translation_group(), kernel_init=nn.initializers.normal(0.01))
        case _:
            model = nk.models.RBM()
    mode = "complex" if system.network == "complex_rbm" else "real"
    return Problem(graph, hamiltonian, model, nk.sampler.rules.ExchangeRule(graph=graph), mode)


def _build_gauge_theory() -> Problem:
    """Return the electric energy of each edge of K5 minus the Wilson loop of each triangle, for each copy."""
    edge_count = len(K5_EDGES)
    hilbert = nk.hilbert.HomogeneousHilbert(nk.utils.StaticRange(-1, 1, 3), U1_COPY_COUNT * edge_count)
    raising = np.roll(np.eye(3), 1, axis=0)
    loop = np.kron(np.kron(raising, raising), raising.T)
    terms = [(np.diag([1.0, 0, 1]), [site]) for site in range(hilbert.size)]
    for (a, b, c), copy in itertools.product(itertools.combinations(range(5), 3), range(U1_COPY_COUNT)):
        sites = [copy * edge_count + K5_EDGES.index(edge) for edge in ((a, b), (b, c), (a, c))]
        terms.append((-loop - loop.T, sites))
    hamiltonian = nk.operator.LocalOperator(hilbert, *map(list, zip(*terms, strict=True))).to_jax_operator()
    return Problem(K5_EDGES, hamiltonian, nk.models.MLP(hidden_dims=(64, 64)), nk.sampler.rules.LocalRule())


def build_problem(job: Job) -> Problem:
    """Return the problem of `job`, with projdsl's own network if the contender's variant is "library"."""
    if job.system.network == "k5_mlp":
        problem = _build_gauge_theory()
    elif job.system.electron_count:
        problem = _build_hubbard(job.system, job.contender.variant == "library")
    else:
        problem = _build_heisenberg(job.system)
    jax.tree.leaves(problem.hamiltonian)  # builds the operator's tables before any timer starts
    return problem
