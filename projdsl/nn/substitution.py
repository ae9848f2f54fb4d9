"""Substitution of faster implementations for the determinants and tanh in a user's network."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core, linear_util

from projdsl.execution import ExecutionConfig, get_execution_config
from projdsl.nn import determinant
from projdsl.nn.fast_tanh import compute_tanh

type _Program = core.Jaxpr | core.ClosedJaxpr

_PROGRAM_TYPES = (core.Jaxpr, core.ClosedJaxpr)
_RULE_PARAMETERS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk")  # trace the rules of custom_jvp and custom_vjp
_CACHED_PROGRAM_COUNT = 256

_compute_tanh = jax.jit(compute_tanh)


def substitute_kernels[Result](compute: Callable[[], Result]) -> Result:
    """Run `compute` with `determinant.slogdet` in place of `jax.numpy.linalg.slogdet` and `det`.

    That is faster, and keeps the gradient of a sum correct where one term is singular. It also applies
    inside `jit`, `vmap`, `checkpoint`, loops, conditionals and functions with custom derivatives. On a CPU,
    `compute_tanh` also replaces a double-precision tanh, which dominates a small perceptron with GELU.
    """
    program, shapes = jax.make_jaxpr(compute, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(_rewrite_program(program))())


def _rewrite_program(program: _Program) -> _Program:
    """Return `program` with its determinants replaced, or the same object if it has none."""
    equations = [_rewrite_equation(equation) for equation in program.eqns]
    if all(new is old for new, old in zip(equations, program.eqns, strict=True)):
        return program
    if isinstance(program, core.Jaxpr):
        return program.replace(eqns=equations)
    return program.replace(jaxpr=program.jaxpr.replace(eqns=equations))


def _rewrite_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
    parameters = equation.params
    if equation.primitive is jax.lax.tanh_p:
        return _rewrite_tanh(equation)
    if equation.primitive.name == "jit":
        with equation.ctx.manager:
            body = _rewrite_jit_body(parameters["jaxpr"], parameters["name"], get_execution_config())
        rewritten: dict[str, object] = {"jaxpr": body}
    else:
        rewritten = {name: _rewrite_parameter(value) for name, value in parameters.items()}
    if all(value is parameters[name] for name, value in rewritten.items()):
        return equation
    rewritten |= {name: _rewrite_rule(parameters[name]) for name in _RULE_PARAMETERS if name in parameters}
    return equation.replace(params=parameters | rewritten)


def _rewrite_tanh(equation: core.JaxprEqn) -> core.JaxprEqn:
    aval = cast(jax.core.ShapedArray, equation.invars[0].aval)
    if aval.dtype != "float64" or aval.weak_type or not get_execution_config().use_cpu_kernels:
        return equation
    with equation.ctx.manager:
        (call,) = jax.make_jaxpr(_compute_tanh)(aval).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _rewrite_parameter(value: object) -> object:
    if isinstance(value, _PROGRAM_TYPES):
        return _rewrite_program(value)
    if type(value) is tuple:
        items = tuple(map(_rewrite_parameter, value))
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    return value


def _rewrite_rule(rule: linear_util.WrappedFun) -> linear_util.WrappedFun:
    @functools.cache
    def trace_rule(*flags: bool) -> tuple[Any, ...]:
        program, *rest = rule.call_wrapped(*flags)
        return _rewrite_program(program), *rest

    return linear_util.wrap_init(trace_rule, debug_info=rule.debug_info)


# JAX caches compiled code by the identity of a `jit` body. `config` is only a part of the cache key.
@functools.lru_cache(_CACHED_PROGRAM_COUNT)
def _rewrite_jit_body(body: core.ClosedJaxpr, name: str, config: ExecutionConfig) -> _Program:
    source = (body.jaxpr.debug_info.func_src_info or "").replace("\\", "/")
    if name not in ("slogdet", "det") or "jax/_src/numpy/linalg.py" not in source:
        return _rewrite_program(body)
    # Differentiation keeps the name of a `jit` and changes its arguments and results.
    if len(body.in_avals) != 1 or len(body.out_avals) != (2 if name == "slogdet" else 1):
        return body
    axes = _find_axis_order(body)
    if axes is None:
        return body
    batch_shape = tuple(body.in_avals[0].shape[axis] for axis in axes[:-2])
    if any(result.shape != batch_shape for result in body.out_avals):
        return body

    def compute_replacement(a: Array) -> list[Array]:
        sign, logabsdet = determinant.slogdet(a.transpose(axes).astype(body.out_avals[0].dtype))
        values = [sign, logabsdet] if name == "slogdet" else [sign * jnp.exp(logabsdet)]
        return [value.astype(result.dtype) for value, result in zip(values, body.out_avals, strict=True)]

    return jax.make_jaxpr(compute_replacement)(*body.in_avals)


def _find_axis_order(body: core.ClosedJaxpr) -> list[int] | None:
    """Return the input's batch axes, then its two matrix axes, between which `vmap` may insert others."""
    shape = body.in_avals[0].shape
    axes, is_transposed, slice_shapes = list(range(len(shape))), False, []
    for equation in _iterate_equations(body):
        if equation.primitive.name == "lu":
            return axes
        if equation.primitive.name == "transpose":
            is_transposed = True
            if len(equation.params["permutation"]) == len(axes):
                axes = [axes[axis] for axis in equation.params["permutation"]]
        elif equation.primitive.name in ("slice", "dynamic_slice"):
            slice_shapes.append(cast(jax.core.ShapedArray, equation.outvars[0].aval).shape)
    # The closed forms for the smallest matrices slice the matrix axes and leave the batch axes whole.
    keeps_batch = all(sliced[: len(shape) - 2] == shape[:-2] for sliced in slice_shapes)
    return axes if slice_shapes and keeps_batch and not is_transposed and shape[-1] == shape[-2] else None


def _iterate_equations(program: _Program) -> Iterator[core.JaxprEqn]:
    for equation in program.eqns:
        yield equation
        for value in equation.params.values():
            if isinstance(value, _PROGRAM_TYPES):
                yield from _iterate_equations(value)
