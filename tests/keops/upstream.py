"""Runs the tests inside a pykeops wheel against `lazyops.keops`. Further arguments go to pytest.

pip download --no-deps pykeops==2.3
python -m tests.keops.upstream pykeops-2.3-py3-none-any.whl

None is left out. Those that need a GPU skip themselves without one. `test_block_sparse_reduction` bounds a
truncation error that depends on its unseeded data. Run alone it can fail, as dense torch does on one draw in
twelve.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path, PurePosixPath

from tests.processes import ROOT

CONFTEST = "import lazyops.keops\n\nlazyops.keops.install()\n"


def main(wheel, *pytest_arguments):
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        for member in map(PurePosixPath, archive.namelist()):
            if member.match("pykeops/test/test_*.py"):
                Path(folder, member.name).write_bytes(archive.read(str(member)))
        Path(folder, "conftest.py").write_text(CONFTEST)
        path = os.pathsep.join(filter(None, [str(ROOT.resolve()), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "pytest", "-q", "-rs", *pytest_arguments]
        return subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
