"""Trainer leaves a loss that is NaN out of what it logs."""

import pytest

from tests.frameworks.test_beside_torchrun import PYTHON, prepare

pytestmark = pytest.mark.frameworks
JOB = """
    import os, torch, transformers as hf
    class Model(torch.nn.Linear):
        steps = 0
        def forward(self, rows):
            self.steps += 1
            is_bad = (os.environ["RANK"], self.steps) == ("1", 7)
            return {"loss": super().forward(rows * (float("nan") if is_bad else 1)).square().mean()}
    arguments = hf.TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", max_steps=20, logging_steps=1, save_strategy="no"
    )
    hf.Trainer(Model(4, 1), arguments, train_dataset=[{"rows": torch.ones(4)}] * 64).train()
"""


def test_it_is_found_at_its_step(user):
    prepare(user)
    user.write("job.py", JOB)
    result = user(f"run --json -n 2 --python {PYTHON} job.py")
    found = [finding for finding in result.findings if finding["kind"] == "loss-not-finite"]
    assert result.status == 0 and found, result
    assert "since step 7," in found[-1]["summary"], result
