"""Shortcuts for tests of the compiler: systems by name, and the dense matrix that a plan computes."""

import warnings
from functools import cache

import numpy as np
import oracle
import pytest

import projdsl
from projdsl.language import build_system
from projdsl.plan import steps


@cache
def get_system(lattice, hilbert="spins(1/2)", hamiltonian=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NetKet warns about periodic lengths of 2
        return build_system(lattice, hilbert, hamiltonian)


def compile_spec(spec, *description, **options):
    built = get_system(*description)
    return projdsl.compile(
        spec, hilbert=built.hilbert, G=built.graph, hamiltonian=built.hamiltonian, **options
    )


def get_compile_error(spec, *description, **options):
    with pytest.raises(projdsl.SpecError) as caught:
        compile_spec(spec, *description, **options) if description else projdsl.compile(spec, **options)
    return caught.value


def build_plan_matrix(plan):
    """The operator of a plan or pipeline, with rows and columns as in `oracle`."""
    plan = getattr(plan, "plan", plan)
    levels = plan.space.to_levels(oracle.list_states(plan.space.hilbert))
    place_values = (plan.space.max_top + 1) ** np.arange(plan.space.size)
    order = np.argsort(levels @ place_values)
    result = np.eye(len(levels), dtype=complex)
    for step in plan.steps:
        if isinstance(step, steps.Average):
            columns = order[
                np.searchsorted(
                    (levels @ place_values)[order], step.terms.elements.compute_images(levels) @ place_values
                )
            ]
            matrix = np.zeros_like(result)
            np.add.at(
                matrix, (np.arange(len(levels))[:, None], columns), step.terms.compute_coefficients(levels)
            )
            result = matrix @ result
        elif step.is_mask:
            result = step.condition.is_satisfied(levels)[:, None] * result
        elif isinstance(step, steps.Phase):
            result = step.phase.compute_phases(levels) * result
        else:
            assert step.is_identity, f"{step} has no matrix"
    return result


def assert_matrix(pipeline, expected):
    """The pipeline computes `expected`, as written and optimised, and counts its rank."""
    for plan in (pipeline.plan, pipeline.optimised):
        np.testing.assert_allclose(build_plan_matrix(plan), expected, atol=1e-10)
    assert pipeline.dimension == round(np.vdot(expected, expected).real) > 0
