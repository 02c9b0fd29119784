"""A profile finds the loader and the steps inside a framework's own loop."""

import pytest

from tests.benchmarks.gains import profiled
from tests.cluster.hosts import CHECKOUT
from tests.cluster.needs import lacks

pytestmark = pytest.mark.frameworks


def test_trainers_slow_loader_is_named_with_the_users_line(alone):
    if not (CHECKOUT / ".venv-frameworks/ready").exists():
        lacks("needs the frameworks, which `make test-frameworks` installs")
    result = profiled(alone, "trainer", "input", seconds=2)
    assert "slow-input" in [finding["kind"] for finding in result.findings], result
    for rank in result.events("profile"):
        assert rank["step_seconds"] >= 0.24, result
        assert any("0.15" in line["source"] for line in rank["lines"][:3]), result
