"""Runs snippets in fresh Python processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start_python(script, **variables):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.Popen(command, env=os.environ | variables, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def output_of(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return output.strip()


def run_python(script, **variables):
    return output_of(start_python(script, **variables))
