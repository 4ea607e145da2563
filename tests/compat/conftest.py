import json
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def contract():
    """Horovod's public names and variables, without those of elastic jobs, Ray and Spark."""
    return json.loads(Path(__file__).with_name("horovod-0.28.1.json").read_text())
