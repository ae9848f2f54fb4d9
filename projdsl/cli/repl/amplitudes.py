"""The amplitude of one configuration after each stage."""

import re
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Group
from rich.text import Text

from projdsl.cli.output import build_table
from projdsl.cli.repl.session import Session
from projdsl.cli.repl.states import get_variables
from projdsl.errors import CommandError, format_list
from projdsl.symmetry.space import Space

if TYPE_CHECKING:
    from netket.hilbert import DiscreteHilbert

_MAX_ZERO_LOG = -1e4
_MAX_FINITE_LOG = 700
_LETTER_ALIASES = str.maketrans("↑↓UD−", "udud-")
_ELECTRON_OCCUPATIONS = {"0": (0, 0), "d": (1, 0), "u": (0, 1), "2": (1, 1)}  # NetKet's order: down, up.


def render_amplitudes(session: Session, text: str) -> Group:
    """Render ψ after each stage, at the configuration `text`, or at a random one if `text` is empty."""
    hilbert = session.system.hilbert
    import jax

    from projdsl.nn.variables import get_base_variables

    if text:
        configuration = parse_configuration(text, hilbert)
    else:
        key = jax.random.key(np.random.default_rng().integers(2**31))
        configuration = np.asarray(hilbert.random_state(key))
    variables, stage_texts = get_variables(session), session.stage_texts
    # The network inside a view accepts only reshaped configurations.
    is_reshaped = session.pipeline is not None and not session.pipeline.plan.steps[0].requires_flat_input
    rows = []
    for stage_count in range(is_reshaped, len(stage_texts) + 1):
        model = session.network
        if stage_count:
            prefix = session.compile_spec(" |> ".join(stage_texts[:stage_count]), strict=False)
            model = prefix.wrap(model, warn=False)
        prefix_variables = get_base_variables(variables, len(stage_texts) - stage_count)
        log_amplitude = complex(jax.jit(model.apply)(prefix_variables, configuration[None])[0])
        label = f"|> {stage_texts[stage_count - 1]}" if stage_count else "network"
        rows.append([label, *_format_amplitude(log_amplitude)])
    heading = Text(f"σ = [{', '.join(f'{value:g}' for value in configuration)}]")
    return Group(heading, build_table(rows, ["", "log |ψ|", "phase/π", "ψ"], numeric=True))


def _format_amplitude(log_amplitude: complex) -> list[str]:
    """Format log |ψ|, the phase in units of π, and ψ."""
    if log_amplitude.real <= _MAX_ZERO_LOG:
        return ["-inf", "", "0"]
    # The phase is rounded so that a real amplitude shows no imaginary rounding error.
    phase = 1 - (1 - round(log_amplitude.imag / np.pi, 5)) % 2
    modulus = np.exp(min(log_amplitude.real, _MAX_FINITE_LOG))
    real, imaginary = (modulus * round(function(np.pi * phase), 12) + 0.0 for function in (np.cos, np.sin))
    value = f"{real:.6g}" + (f"{imaginary:+.6g}j" if imaginary else "")
    return [f"{log_amplitude.real:.5f}", f"{phase:.4g}", value * (abs(log_amplitude.real) < _MAX_FINITE_LOG)]


def _parse_values(text: str, space: Space) -> list[int]:
    words = re.findall(r"[^\s,()\[\]]+", text.translate(_LETTER_ALIASES))
    letters = "".join(words)
    if (
        space.spin_states == 2
        and len(letters) == space.n_sites
        and set(letters) <= set(_ELECTRON_OCCUPATIONS)
    ):
        return [_ELECTRON_OCCUPATIONS[letter][block] for block in (0, 1) for letter in letters]
    if space.kind == "spin" and space.top == 1 and set(letters) <= set("ud+-"):
        return [1 if letter in "u+" else -1 for letter in letters]
    words = list(letters) if len(words) == 1 else words
    if not all(re.fullmatch(r"[-+]?[0-9]{1,9}(\.0*)?", word) for word in words):
        raise CommandError(f"cannot read the configuration {text!r}", None, "See :help amp")
    return [int(float(word)) for word in words]


def parse_configuration(text: str, hilbert: "DiscreteHilbert") -> np.ndarray:
    """Parse one value for each mode, with optional brackets and commas, or one letter for each site.

    Raises:
        CommandError: If `text` is malformed, or the configuration is not in `hilbert`.
    """
    space = Space.from_hilbert(hilbert)
    values = _parse_values(text, space)
    if len(values) != space.size:
        raise CommandError(f"the space has {space.size} modes, and the configuration gives {len(values)}")
    for mode, value in enumerate(values):
        if value not in (allowed := np.asarray(hilbert.states_at_index(mode))):
            message = f"mode {mode} cannot take the value {value}"
            raise CommandError(message, None, f"Its values are {format_list(allowed)}.")
    configuration = np.array(values, dtype=allowed.dtype)
    if not space.contains(space.to_levels(configuration[None]))[0]:
        raise CommandError(f"the configuration lies outside the space {hilbert}")
    return configuration
