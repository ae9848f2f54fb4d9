"""Models that look amplitudes up in a table, and count the configurations that they evaluate."""

from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle

EVALUATION_COUNTS = Counter()


def record_evaluations(kind, x):
    """Add the number of configurations in `x` to `EVALUATION_COUNTS[kind]` each time this code runs."""
    jax.debug.callback(lambda rows: EVALUATION_COUNTS.update({kind: rows.size}), x[..., 0])


class LookupModel(nn.Module):
    """An arbitrary wave function, with one amplitude for each configuration of the unconstrained space."""

    local_values: tuple

    def __call__(self, x):
        record_evaluations("call", x)
        return jnp.log(self.look_up(x))

    def look_up(self, x):
        return self.get_variable("params", "amplitudes")[self.compute_indices(x)]

    @nn.nowrap
    def compute_indices(self, x):
        digits = (x[..., None] == np.array(self.local_values)).argmax(-1)
        return digits @ len(self.local_values) ** np.arange(x.shape[-1])


def split_amplitudes(psi):
    return jnp.log(abs(psi)), jnp.sign(psi)


class SignedLookupModel(LookupModel):
    def signed(self, x):
        record_evaluations("signed", x)
        return split_amplitudes(self.look_up(x))


def apply_changes(x, changes):
    is_changed = changes.modes[..., None] == jnp.arange(x.shape[-1])
    return x + (is_changed * changes.deltas[..., None]).sum(-2).astype(x.dtype)


class IncrementalLookupModel(SignedLookupModel):
    max_changed_modes = 2

    def create_cache(self, x):
        record_evaluations("cache", x)
        return x

    def evaluate_changes(self, cache, changes):
        neighbors = apply_changes(cache[:, None], changes)
        record_evaluations("incremental", neighbors)
        return split_amplitudes(self.look_up(neighbors))

    def update_cache(self, cache, changes):
        return apply_changes(cache, changes)


def build_lookup_model(model_class, hilbert, psi):
    """Return a model and variables with the amplitudes `psi`, and 1 outside the Hilbert space."""
    model = model_class(tuple(int(value) for value in hilbert.local_states))
    amplitudes = np.ones(hilbert.local_size**hilbert.size, complex)
    amplitudes[model.compute_indices(oracle.list_states(hilbert))] = psi
    return model, {"params": {"amplitudes": amplitudes}}


def count_evaluations(function, *arguments, **keywords):
    """Return the result of a call, and the evaluations that it made."""
    jax.effects_barrier()
    EVALUATION_COUNTS.clear()
    result = jax.block_until_ready(function(*arguments, **keywords))
    jax.effects_barrier()
    return result, EVALUATION_COUNTS.copy()
