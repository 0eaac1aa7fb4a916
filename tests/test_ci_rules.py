import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        ("def test(): pytest.skip()", False),
        ("@pytest.mark.skip\ndef test(): ...", False),
        ("pytest.skip(allow_module_level=True)", False),
        ("@pytest.mark.gpu\ndef test(): pytest.skip()", True),
    ],
)
def test_in_ci_only_a_test_that_needs_a_gpu_may_skip(tmp_path, source, passes):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}\ndef test_another(): ...\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", tmp_path / "test_it.py"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"CI": "true"}, capture_output=True, text=True)
    assert (done.returncode == 0, "CI skips nothing" in done.stdout) == (passes, not passes), done.stdout
