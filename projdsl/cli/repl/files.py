"""Loading of a session from a file or a run's directory, and saving as a run file."""

import json
from dataclasses import replace
from pathlib import Path

import projdsl
from projdsl.cli.repl.background_import import wait_for_import
from projdsl.cli.repl.session import DEFAULT_PARTS, SYSTEM_FIELDS, Session, TrainedState
from projdsl.cli.repl.states import build_bare_state
from projdsl.config.document import read_document
from projdsl.config.run_file import get_system_expressions, load_run_file_summary, locate_spec_errors
from projdsl.config.source import SUFFIXES
from projdsl.errors import CommandError


def load_session(path: Path, current: Session, phase: int | None = None) -> Session:
    """Load a run's trained state, a run file's system and last phase, or another file's `projector`.

    Args:
        path: A run's output directory, a config file, or a file from `projdsl.save`.
        current: The session that supplies the bindings, and the system if the file has none.
        phase: The 1-based phase of a run. The default is the last.

    Returns:
        The new session.

    Raises:
        SpecError: If `path` cannot be read or is invalid.
    """
    if path.is_dir():
        return _load_run(path, current, phase)
    if phase is not None:
        raise CommandError(f"--phase needs a run's output directory, and {path} is not a directory")
    if path.is_file() and path.suffix.lower() not in SUFFIXES:
        return _load_saved_state(path, current)
    with locate_spec_errors(path):
        if not get_system_expressions(read_document(path)):
            return current.apply_line(projdsl.load_spec(path, bound=current.bound_names))
        summary = load_run_file_summary(path)
        parts = DEFAULT_PARTS | summary.system | {"model": summary.model or DEFAULT_PARTS["model"]}
        session = Session(parts, bindings=current.bindings)
        _ = session.network
        if not summary.projector:
            return session
        session.compile_spec(summary.projector)  # The unformatted text, so that an error has a location.
        return session.apply_line(summary.projector)


def _load_saved_state(path: Path, current: Session) -> Session:
    like = build_bare_state(current)
    state = projdsl.load(path, like=like, G=current.system.graph, **current.bindings)
    return _apply_trained_state(replace(current, stages=()), TrainedState(state, str(path)))


def _apply_trained_state(session: Session, trained: TrainedState) -> Session:
    session = replace(session, trained=trained)
    return session.apply_line(" |> ".join(trained.stage_texts)) if trained.stage_texts else session


def _load_run(directory: Path, current: Session, phase: int | None) -> Session:
    wait_for_import()
    from projdsl.runs.checkpoint import read_checkpoint

    state = projdsl.load(directory, phase=phase)
    checkpoint = read_checkpoint(directory)
    config, index = checkpoint.config, (phase or len(checkpoint.phases)) - 1
    trained = TrainedState(state, f"{directory}" + (f" phase {phase}" if phase else ""))
    parts = {**config.system.model_dump(), "model": config.get_model_text(index)}
    return _apply_trained_state(Session(parts, bindings=current.bindings), trained)


def save_session(path: Path, session: Session, overwrite: bool) -> str:
    """Write the session as a run file, or only its spec if its system came from Python.

    Args:
        path: The file, whose suffix selects the format.
        session: The session.
        overwrite: Whether to replace an existing file.

    Returns:
        A message that says what was written.

    Raises:
        CommandError: If the suffix is unknown, there is nothing to save, or the file already exists.
    """
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise CommandError(f"{path} does not name a format", None, "End the name with .toml, .yaml or .json")
    system = {part: session.parts[part] for part in SYSTEM_FIELDS if part in session.parts}
    phase = {"projector": str(projdsl.parse(session.spec))} if session.spec else {}
    if {"lattice", "hilbert", "model"} <= session.parts.keys():
        text = _format_run_file(suffix, system, {"model": session.parts["model"], **phase})
        is_complete = "hamiltonian" in system
        hint = f"Train it with: projdsl run {path}" if is_complete else "It needs a hamiltonian to run."
    elif phase:
        is_json = suffix == ".json"
        text = json.dumps(phase, ensure_ascii=False) + "\n" if is_json else _format_table(suffix, phase)
        hint = "It holds the spec alone, since the system came from Python."
    else:
        raise CommandError("there is nothing to save", None, "Type a spec first.")
    content = text.encode()
    try:
        with path.open("wb" if overwrite else "xb") as file:
            file.write(content)
    except FileExistsError:
        hint = f"Choose another name, or type :save {path} --overwrite"
        raise CommandError(f"{path} exists", None, hint) from None
    return f"Saved {path}{', without the trained parameters' if session.trained else ''}. {hint}"


def _format_run_file(suffix: str, system: dict[str, str], phase: dict[str, str]) -> str:
    if suffix == ".json":
        return json.dumps({"system": system, "train": [phase]}, indent=2, ensure_ascii=False) + "\n"
    if suffix == ".toml":
        return f"[system]\n{_format_table(suffix, system)}\n[[train]]\n{_format_table(suffix, phase)}"
    phase_text = _format_table(suffix, phase, "    ").lstrip()
    return f"system:\n{_format_table(suffix, system, '  ')}train:\n  - {phase_text}"


def _format_table(suffix: str, table: dict[str, str], indent: str = "") -> str:
    """Format one key-value pair on each line. JSON string syntax is valid in TOML and YAML."""
    separator = " =" if suffix == ".toml" else ":"
    return "".join(
        f"{indent}{key}{separator} {json.dumps(text, ensure_ascii=False)}\n" for key, text in table.items()
    )
