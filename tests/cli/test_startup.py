"""The compilation cache of the commands."""

import os
import subprocess
import sys

from marks import needs_fresh_process

from projdsl.cli.startup import prune_cache

COMPILING_PLUGIN = "import jax\njax.jit(lambda x: x + 1)(1.0)\n"


@needs_fresh_process
def test_command_caches_compiled_programs_unless_jax_has_its_own_directory(tmp_path):
    (tmp_path / "plugin.py").write_text(COMPILING_PLUGIN)
    command = [sys.executable, "-m", "projdsl", "explain", "novac", "--plugin", str(tmp_path / "plugin.py")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    own_directory = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "own")}
    subprocess.run(command, env=environment | own_directory, check=True, capture_output=True)
    assert not (tmp_path / "cache").exists()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert list((tmp_path / "cache" / "projdsl" / "jax").glob("*-cache"))


def test_prune_cache_deletes_least_recently_used_and_empty_entries_only(tmp_path):
    sizes = {"notes.txt": 99, "oldest-cache": 10, "old-cache": 10, "new-cache": 10, "empty-cache": 0}
    for access_time, (name, size) in enumerate(sizes.items()):
        (tmp_path / name).write_bytes(bytes(size))
        os.utime(tmp_path / name, (access_time, 0))
    prune_cache(tmp_path, max_bytes=25)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "old-cache", "new-cache"}


@needs_fresh_process
def test_distributed_run_on_cpus_turns_the_compilation_cache_off():
    program = """
import jax
from projdsl.cli.run import _initialize_distributed
jax.distributed.initialize = lambda: None
_initialize_distributed()
print(jax.config.jax_enable_compilation_cache)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "true"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "False\n"
