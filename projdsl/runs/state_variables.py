"""A state's variables in their saved form: the bare network's tree, and the stages' arrays by path."""

import hashlib
from collections.abc import Mapping, Sequence

import flax.linen as nn
import jax
import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict, unflatten_dict
from netket.hilbert import DiscreteHilbert
from netket.vqs import VariationalState

from projdsl.errors import ModelError
from projdsl.models.initialization import initialize_variables
from projdsl.nn.external import Adapter
from projdsl.nn.variables import BASE, Variables, count_base_levels, get_base_variables
from projdsl.nn.wrappers import get_plan, split_layers
from projdsl.plan.subspace import Subspace
from projdsl.runs.distributed import copy_to_host, restore_array
from projdsl.symmetry.space import Space
from projdsl.vqs.projection import get_model

type StageVariables = dict[str, np.ndarray]
"""The arrays that stages own, by paths such as "params/base/g"."""


def create_variables(model: nn.Module, hilbert: DiscreteHilbert, seed: int) -> dict[str, Variables]:
    """The initial variables of `model`. An nnx model has those that it holds, with its empty collections."""
    if isinstance(model, Adapter) and model.external.init is not None:
        key = jax.random.key(seed)
        return dict(model.external.init({"params": key}, hilbert.random_state(key, 1)))
    return dict(initialize_variables(model, hilbert, seed))


def list_stage_texts(state: VariationalState) -> list[str]:
    """The text of each stage of `state`, innermost first."""
    return [step.text for step in split_layers(get_model(state))[0]]


def get_subspace(state: VariationalState) -> Subspace:
    """The subspace that `state` is known to lie in."""
    return get_plan(get_model(state), Space.from_hilbert(state.hilbert)).final_subspace


def compute_sector_id(state: VariationalState) -> str:
    """A digest that is equal for two states of one system if their symmetry sectors and masks are."""
    masks = sorted(step.text for step in split_layers(get_model(state))[0] if step.is_mask)
    return hashlib.sha256(get_subspace(state).sector.fingerprint + repr(masks).encode()).hexdigest()


def extract_network_variables(state: VariationalState) -> dict[str, Variables]:
    """The variables of the bare network of `state`, as NumPy arrays in dictionaries with string keys."""
    variables = get_base_variables(state.variables, len(list_stage_texts(state)))
    return serialization.to_state_dict(copy_to_host({"params": {}, **variables}))


def extract_stage_variables(state: VariationalState) -> StageVariables:
    """The variables that the stages of `state` own, as NumPy arrays."""
    depth = len(list_stage_texts(state))
    arrays = flatten_dict(state.variables).items()
    return copy_to_host(
        {"/".join(path): x for path, x in arrays if count_base_levels(path[1:], depth) < depth}
    )


def restore_network_variables(
    template: Variables, saved: Variables, source_name: str
) -> dict[str, Variables]:
    """Invert `extract_network_variables`.

    Args:
        template: Variables of the network, which give the tree structure and the dtypes.
        saved: The saved arrays.
        source_name: The origin of `saved`, for the error message.

    Returns:
        The arrays of `saved` on the device, in the tree structure of `template`.

    Raises:
        ModelError: If an array is missing, has another shape, or is complex where the network's is real.
    """
    expected, found = (flatten_dict(serialization.to_state_dict(dict(v)), sep="/") for v in (template, saved))
    for path in sorted(expected.keys() | found.keys()):
        old, new = found.get(path), expected.get(path)
        is_present = old is not None and new is not None
        if not is_present or old.shape != new.shape or np.iscomplexobj(old) > np.iscomplexobj(new):
            old_text, new_text = ("absent" if x is None else f"{x.dtype}{list(x.shape)}" for x in (old, new))
            detail = f"{path} is {old_text} there, and {new_text} in the model."
            raise ModelError(f"the variables in {source_name} do not fit the model", None, detail)
    restored = serialization.from_state_dict(dict(template), {key: saved.get(key, {}) for key in template})
    return jax.tree.map(lambda new, old: jax.device_put(old.astype(new.dtype)), dict(template), restored)


def transfer_stage_variables(
    variables: StageVariables, source_stages: Sequence[str], target_stages: Sequence[str]
) -> StageVariables:
    """Move the variables of the leading stages that two specs share to their paths under the second spec.

    Args:
        variables: The stage variables under the first spec.
        source_stages: The first spec's stage texts, innermost first.
        target_stages: The second spec's stage texts, innermost first.

    Returns:
        The variables of the shared stages, by their new paths.
    """
    source, target = list(source_stages), list(target_stages)
    transferred = {}
    for path, values in variables.items():
        collection, *keys = path.split("/")
        level = count_base_levels(keys, len(source))
        prefix_length = len(source) - level
        if source[:prefix_length] == target[:prefix_length]:
            transferred["/".join([collection, *[BASE] * (len(target) - prefix_length), *keys[level:]])] = (
                values
            )
    return transferred


def set_stage_variables(state: VariationalState, variables: Mapping[str, np.ndarray]) -> bool:
    """Assign those of `variables` that `state` has with the same shape, and return whether any changed."""
    current = extract_stage_variables(state)
    changed = {
        path: values.astype(np.result_type(values, current[path]))
        for path, values in variables.items()
        if path in current and values.shape == current[path].shape and np.any(values != current[path])
    }
    if changed:
        arrays = flatten_dict(state.variables)
        restored = {
            path: restore_array(array, changed[key])
            for path, array in arrays.items()
            if (key := "/".join(map(str, path))) in changed
        }
        state.variables = unflatten_dict(arrays | restored)
    return bool(changed)
