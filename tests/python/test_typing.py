import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]],
    ids=["mypy", "pyright"],
)
def test_decorated_functions_keep_their_signatures(checker):
    app = Path(__file__).with_name("typed_app.py")
    subprocess.run([sys.executable, "-m", *checker, app], check=True)
