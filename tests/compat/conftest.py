import pytest

from support.contract import CONTRACT


@pytest.fixture(scope="session")
def contract():
    """Horovod's public names and variables, without those of Ray and Spark."""
    return CONTRACT
