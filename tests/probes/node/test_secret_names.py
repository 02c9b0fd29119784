"""One list of names for variables, options and text; and secrets known only by fingerprint."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktop.launchers._spec.job import Job
from ranktop.launchers._spec.secrets import is_secret
from ranktop.probes._masking import Secrets, mask_by_look
from ranktop.probes._node.common.fingerprints import fingerprints
from ranktop.tui._picker.last_choices import without_secrets

KEY = "9f8a7c6d5e4b3a291807f6e5d4c3b2a1"
NAMES = (
    "wandb_key", "hf_token", "api_key", "db_pass", "mysql_pwd", "github_pat", "passphrase",
    "slack_webhook", "service_key", "token_for_hub", "aws_secret_access_key", "basic_auth",
)  # fmt: skip


def lines(name, value):
    dashed, dotted = name.replace("_", "-"), name.replace("_", ".")
    return [
        (f"--{name}", value),
        (f"--{dashed}={value}",),
        (f"{dotted}={value}",),
        (f"+logger.{name}={value}",),
    ]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_means_the_same_everywhere(name):
    assert is_secret(name.upper(), KEY)
    for words in lines(name, KEY):
        assert set(Job(("t.py", *words), "/").secret_values()) == {KEY}, words
        assert KEY not in " ".join(without_secrets(words)) + mask_by_look(" ".join(words)), words
    for text in (repr({name: KEY}), json.dumps({name: KEY}), f"Namespace({name}='{KEY}')"):
        assert KEY not in mask_by_look(text), text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input_key", "context_messages"), ("metric_key", "eval/accuracy"),
        ("key", "layer1.0.conv2.weight"), ("tokenizer", KEY), ("max_tokens", "1000000"),
        ("token_dropout", "0.12345"), ("think_token", "<think>"), ("pad_token", "padding"),
        ("token_file", "hub-token"), ("keyframes", KEY), ("token_type", "wordpiece"),
    ],
)  # fmt: skip
def test_a_training_option_is_no_secret(name, value):
    for words in lines(name, value):
        assert not list(Job(("t.py", *words), "/").secret_values()), words
        assert mask_by_look(" ".join(words)) == " ".join(words)


def by_fingerprint(*values):
    known = Secrets()
    known.expect(fingerprints(values, "00ff"))
    return known


@given(
    st.text("abXY09'\"\\/+é", min_size=4, max_size=90).map(lambda text: f"K{text}Z"),
    st.sampled_from([str, repr, json.dumps, shlex.quote]),
)
def test_a_fingerprint_masks_what_the_value_would(value, quoted):
    line = f"{quoted(value)} between {quoted(value)}"
    assert by_fingerprint(value).mask(line) == Secrets([value]).mask(line) != line
    assert by_fingerprint(value).mask_bytes(line.encode()).decode() == Secrets([value]).mask(line)


def test_a_fingerprint_masks_nothing_else():
    spoilt = ((KEY[:n], KEY[n + 1 : -n - 1], KEY[len(KEY) - n :]) for n in range(len(KEY) // 2))
    near = " ".join(map("#".join, spoilt)).encode()
    known = by_fingerprint(KEY)
    known.expect(["", "zz:0:9:00:00", "20:0:9:00:00", "616263:-4:9:00:00"])
    assert known.mask_bytes(near) is near


def test_a_sample_that_overlaps_another_match_is_found():
    known = by_fingerprint("XYXYXYXY", "123123123123")
    assert known.mask_bytes(b"< XYXYXYXYX 23123123123123 >") == b"< ***X 23*** >"


def test_events_are_wiped_at_their_size():
    value = "pass'wörd\"\\1"
    event = json.dumps({"type": "raised", "message": f"no {value}", "tail": repr(value)}).encode()
    wiped = Secrets([value, "raised"]).wipe(event)
    assert len(wiped) == len(event) and b"pass" not in wiped
    assert json.loads(wiped)["type"] == "raised"
