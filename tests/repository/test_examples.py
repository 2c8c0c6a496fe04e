"""The example of several GPUs runs in tests/distributed."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_the_decoder_matches_eager():
    result = subprocess.run([sys.executable, EXAMPLES / "moe_decoder.py", "--tiny"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("match eager's") == 2
