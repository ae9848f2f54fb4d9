"""Flax serialisation of projected states, in a format that their plain classes also read and write."""

import inspect
from collections.abc import Mapping
from typing import Any

import netket as nk
from flax import serialization

from projdsl.vqs.netket_internals import get_serialized_sampler_state

_ADAPTATION_KEY = "sampler_adaptation"
"""The key of the sampler state's fields that NetKet does not serialise. Plain states ignore it."""


def recast_state[State](state: nk.vqs.VariationalState, state_class: type[State]) -> State:
    """Return a shallow copy of `state` as an instance of `state_class`."""
    copy = object.__new__(state_class)
    vars(copy).update(vars(state))
    return copy


def register_serialization(state_class: type, plain_class: type) -> None:
    """Register Flax serialisers for `state_class` that extend those of its base `plain_class`."""

    def serialize_state(state: nk.vqs.VariationalState) -> dict[str, Any]:
        saved = serialization.to_state_dict(recast_state(state, plain_class))
        if not isinstance(getattr(state, "sampler_state", None), nk.sampler.MetropolisSamplerState):
            return saved
        fields = vars(get_serialized_sampler_state(state))
        omitted = {name: fields[name] for name in _find_added_fields(state) - saved["sampler_state"].keys()}
        return {**saved, _ADAPTATION_KEY: serialization.to_state_dict(omitted)}

    def deserialize_state(
        state: nk.vqs.VariationalState, saved: Mapping[str, Any]
    ) -> nk.vqs.VariationalState:
        restored = serialization.from_state_dict(recast_state(state, plain_class), saved)
        if adaptation := saved.get(_ADAPTATION_KEY):
            names = _find_added_fields(restored) & adaptation.keys()
            fields = {name: getattr(restored.sampler_state, name) for name in names}
            fields = serialization.from_state_dict(fields, adaptation)
            restored.sampler_state = restored.sampler_state.replace(**fields)
        return recast_state(restored, state_class)

    # Flax looks its serialisers up by exact type.
    serialization.register_serialization_state(state_class, serialize_state, deserialize_state)


def _find_added_fields(state: nk.vqs.MCState) -> set[str]:
    """Return the names of the fields that the class of `state.sampler_state` adds to NetKet's."""
    classes = [cls for cls in type(state.sampler_state).__mro__ if cls.__module__.startswith("projdsl.")]
    return {name for cls in classes for name in inspect.get_annotations(cls)} & vars(
        state.sampler_state
    ).keys()
