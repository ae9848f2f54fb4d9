"""A Flax linen adapter for nnx, Equinox and `apply_fun` models."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax
import flax.linen as nn
from jax import Array


@dataclasses.dataclass(frozen=True)
class ExternalModel:
    """NetKet's form of an nnx, Equinox or `apply_fun` model: anything with `apply(variables, x)`."""

    model: Any
    init: Callable[..., Any] | None = None


class Adapter(nn.Module):
    """A Flax module whose variables are those of an external model, in the form that NetKet gives them."""

    external: ExternalModel

    def __call__(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        model = self.external.model
        if self.is_initializing():
            if self.external.init is None:
                raise RuntimeError("this model has no init function: give the state its variables")
            self._store_variables(self.external.init({"params": self.make_rng("params")}, x))
        variables = flax.core.unfreeze(self.variables)
        mutable = [name for name in variables if name != "params" and self.is_mutable_collection(name)]
        if not mutable or self.is_mutable_collection("params"):
            return model.apply(variables, x, *args, **kwargs)
        output, updates = model.apply(variables, x, *args, mutable=mutable, **kwargs)
        self._store_variables(updates)
        return output

    def _store_variables(self, variables: Mapping[str, Any]) -> None:
        for collection, tree in variables.items():
            if self.scope.parent is not None:
                self.scope.parent.put_variable(collection, self.name, tree)
            else:
                for name, value in tree.items():
                    self.put_variable(collection, name, value)
