"""Comparison of a run's settings with those in the checkpoint that it resumes."""

import json
from collections.abc import Mapping
from dataclasses import replace

from projdsl.config.schema import RunConfig
from projdsl.errors import RunError
from projdsl.runs.checkpoint import Checkpoint
from projdsl.runs.live_objects import is_placeholder
from projdsl.syntax import parse

_MUTABLE_RUN_KEYS = {"pictures", "checkpoint_seconds", "reference_energy"}
_SAMPLER_KEYS = {"sampler", "sweep"}
_MUTABLE_UNFINISHED_KEYS = {"measure_samples", "measure", *_SAMPLER_KEYS}
"""The keys that can repair a failed closing measurement."""
_EXPRESSION_KEYS = {"lattice", "hilbert", "hamiltonian", "model", "projector"}
_DERIVED_KEYS = {"table_index", "parent_index", "sectors", "sector"}
_FORMAT_1_DEFAULTS = {"samples": 512, "diag_shift": 1e-3}
"""Format 1 stores these values for keys that the run file omits."""


def resume_checkpoint(saved: Checkpoint, config: RunConfig, directory_name: str) -> Checkpoint:
    """Combine the progress in `saved` with the settings in `config`.

    Args:
        saved: The checkpoint that was read.
        config: The settings of the resumed run.
        directory_name: The output directory, for the error message.

    Returns:
        The checkpoint to continue from.

    Raises:
        RunError: If a setting that the saved progress depends on has changed.
    """
    if changes := _list_changes(saved, config):
        advice = (
            "Restore them, or use another output directory. Phases not yet started may change or be added."
        )
        message = f"the settings differ from those of the run in {directory_name}"
        raise RunError(message, None, *changes, advice)
    records = []
    for record, old, new in zip(saved.phases, saved.config.phases, config.phases, strict=False):
        is_same_sampler = old.model_dump(include=_SAMPLER_KEYS) == new.model_dump(include=_SAMPLER_KEYS)
        records.append(record if is_same_sampler else replace(record, chains_and_optimiser={}))
    return Checkpoint(config, records)


def _list_changes(saved: Checkpoint, config: RunConfig) -> list[str]:
    if len(config.phases) < len(saved.phases):
        return [f"It has started {len(saved.phases)} phases, and the file now has {len(config.phases)}."]
    excluded = {"system", "train", *_MUTABLE_RUN_KEYS}
    tables: list[tuple[str, Mapping[str, object], Mapping[str, object]]] = [
        ("", saved.config.model_dump(exclude=excluded), config.model_dump(exclude=excluded)),
        ("system.", dict(saved.config.system), dict(config.system)),
    ]
    for record, old, new in zip(saved.phases, saved.config.phases, config.phases, strict=False):
        skipped_keys = _DERIVED_KEYS | (_MUTABLE_UNFINISHED_KEYS if record.result is None else set())
        old_table, new_table = (phase.model_dump(exclude=skipped_keys) for phase in (old, new))
        tables.append((f"train.{new.table_index}.", old_table, new_table))
    changes = []
    for prefix, old_values, new_values in tables:
        for key in new_values:
            old_text, new_text = (_format_setting(key, values[key]) for values in (old_values, new_values))
            is_omitted = new_values[key] is None and _FORMAT_1_DEFAULTS.get(key) == old_values[key]
            if old_text != new_text and not is_omitted:
                changes.append(f"{prefix}{key} was {old_text} and is now {new_text}.")
    return list(dict.fromkeys(changes))


def _format_setting(key: str, value: object) -> str:
    """`value` as JSON, with an expression in its canonical spelling."""
    if key in _EXPRESSION_KEYS and isinstance(value, str) and value and not is_placeholder(value):
        value = str(parse(value))
    return json.dumps(value, ensure_ascii=False)
