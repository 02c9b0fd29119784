import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktop.launchers._spec.job import Job
from ranktop.launchers._spec.secrets import is_secret
from ranktop.probes._masking import Secrets
from ranktop.probes._text import one_line

VALUE = st.text("abXY09'\"\\/+é", min_size=12, max_size=40).map(lambda text: f"K{text}Z")


@given(VALUE, st.sampled_from([str, repr, json.dumps, shlex.quote]))
def test_a_value_is_masked_however_it_is_quoted(value, quoted):
    line = f"before {quoted(value)} after\n"
    for shown in (Secrets([value]).mask_bytes(line.encode()).decode(), Secrets([value]).mask(line)):
        assert shown.replace("'", "").replace('"', "") == "before *** after\n"


@pytest.mark.parametrize("cut", range(6, 15))
def test_a_value_is_masked_where_it_was_cut(cut):
    value = "made-up-0123456789ab"
    known, data = Secrets([value]), f"< {value} >".encode()
    assert [known.mask_bytes(part) for part in (data[: 2 + cut], data[2 + cut :])] == [
        b"< ***",
        b"*** >",
    ]
    assert known.mask(one_line(value, cut + 1)) == "***…"


def test_without_a_secret_a_chunk_is_not_touched():
    chunk = b"step 1 false\n" * 9
    assert Secrets(["false"]).mask_bytes(chunk) is chunk
    assert Secrets(["made-up"]).mask_bytes(chunk) is chunk


def test_names_in_an_event_go_on_matching():
    event = {"host": "worker", "evidence": [{"host": "worker", "text": "a worker"}]}
    assert Secrets(["worker"]).mask_fields(event)["evidence"] == [
        {"host": "worker", "text": "a ***"}
    ]


@pytest.mark.parametrize(
    "setting",
    [
        "TOKENIZERS_PARALLELISM=false", "TOKENIZER=bert-base-uncased", "MAX_TOKENS=100000",
        "TOKEN_LIMIT=100000", "HF_TOKEN_PATH=/keys/hub", "EOS_TOKEN=<|endoftext|>",
        "GOOGLE_APPLICATION_CREDENTIALS=/keys/job.json", "SSH_AUTH_SOCK=/tmp/agent",
        "OLDPWD=/home/me",
    ],
)  # fmt: skip
def test_harmless_values_stay(setting):
    name, value = setting.split("=")
    assert not is_secret(name, value)
    assert not list(Job(("t.py",), "/", env={name: value}, setup=setting).secret_values())


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "DB_PASS", "MYSQL_PWD", "SLACK_WEBHOOK_URL"]
)
@pytest.mark.parametrize("value", ["/made+up/base64", "12345678"])
def test_secrets_are_known_in_variables_and_in_the_setup(name, value):
    for job in (
        Job(("t.py",), "/", env={name: value}),
        Job(("t.py",), "/", setup=f"export {name}='{value}'; A_TOKEN=$(cat ~/.token)"),
    ):
        assert set(job.secret_values()) == {value}
