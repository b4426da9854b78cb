"""Run Python code in a subprocess."""

import os
import subprocess
import sys
import textwrap


def run_in_subprocess(code, **environment):
    """Return the stdout of `code`, after asserting that it exits with 0 and an empty stderr."""
    process = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.strip()
