"""`ranktop report`: complete, without secrets, and with no markup but its own."""

from importlib.metadata import version

import pytest
from markdown_it import MarkdownIt

from ranktop.probes._masking import mask_by_look

HOSTILE = "<img src=x> [a](http://e.invalid/) ``` | **b** @someone #12 \x1b[31m"
JOB = f"""
    import os, sys, time
    print("step 4", os.environ["MY_API_KEY"], *sys.argv[1:])
    print("```\\n# not a heading")
    if os.environ["RANK"] == "1":
        raise KeyError({HOSTILE!r} + "x" * 70 + os.environ["MY_API_KEY"])
    time.sleep(600)
"""


def test_a_failed_run(user):
    user.write("job.py", JOB)
    key = "opaque-0123456789-abcdefghijklmnopqrstuvwxyz"
    user(f"run -H n1,n2 -e MY_API_KEY={key} -e PLAIN=seen job.py --password hunter2hunter2")
    user("retry -e MORE=1")
    assert user("report -o out.md").status == 0
    text = (user.project / "out.md").read_text()
    assert text == user("report").out
    assert not [secret for secret in (key[:8], "hunter2", "\x1b") if secret in text], text
    for part in (
        "PLAIN=seen",
        "job.py:6",
        version("torch").partition("+")[0],
        "n1, n2: MORE=1",
        "step 4 *** --password ***",
    ):
        assert part in text, text

    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    headings = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    assert headings == [
        "job-1, attempt 2: failed", "Cause: user-exception (certain)", "Last lines of rank 1",
        "Last lines of rank 0", "Placement", "Versions", "Variables", "Attempts",
    ]  # fmt: skip
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    assert not [child for child in inline if child.type == "text" and "@someone" in child.content]
    assert "can't be written" in user("report -o missing/out.md").err


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("export WANDB_API_KEY=abc123; x", "export WANDB_API_KEY=***; x"),
        ("{'hub_token': 'a b', 'eos_token': '</s>'}", "{'hub_token': ***, 'eos_token': '</s>'}"),
        ("--hf-token abc --lr 3", "--hf-token *** --lr 3"),
        ("https://me:pw@host/x", "https://me:***@host/x"),
        ("using hf_" + "a" * 30, "using ***"),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc", "***"),
        ("max_new_tokens=9 token=None", "max_new_tokens=9 token=None"),
    ],
)
def test_secrets_are_known_by_their_shape(text, masked):
    assert mask_by_look(text) == masked
