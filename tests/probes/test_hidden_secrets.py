"""Secrets that a job prints encoded, that a line labels, and that lie in a node's files."""

import base64
import json
import os
import threading
from urllib.parse import quote, quote_plus

import pytest

from ranktop.probes._masking import Secrets
from ranktop.probes._node.common.fingerprints import Fingerprint, fingerprints
from ranktop.probes._node.system import credential_files
from ranktop.probes._observations import Frame

KEY = "Qm7/x+Zr2 k&9'Tw\"é?>~Lp4vB8nY"


def by_fingerprint(values):
    known = Secrets()
    known.expect(fingerprints(values, "00ff"))
    return known


def in_base64(before, encode=base64.b64encode):
    return lambda value: encode(f"{before}{value}:x".encode()).decode()


ENCODINGS = {
    "url": lambda value: quote(value, safe=""),
    "path": quote,
    "form": quote_plus,
    "json": lambda value: json.dumps(value, ensure_ascii=False),
    "json with slashes": lambda value: json.dumps(value).replace("/", "\\/"),
    "json in json": lambda value: json.dumps(json.dumps(value)),
    "bytes": lambda value: repr(value.encode()),
    "hex": lambda value: value.encode().hex(),
    "HEX": lambda value: value.encode().hex().upper(),
    **{f"base64 after {name}": in_base64(name) for name in ("me:", "you:", "they:")},
    **{f"for URLs after {n}": in_base64(n, base64.urlsafe_b64encode) for n in ("", "a", "ab")},
}


def remains(text, printed):
    return [printed[n : n + 10] for n in range(len(printed) - 9) if printed[n : n + 10] in text]


@pytest.mark.parametrize("knowing", [Secrets, by_fingerprint])
@pytest.mark.parametrize("value", [KEY, "z9?>~K", "7c1e04b9a2d8f3665b0e"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_encoded_value_is_masked_and_not_stored(knowing, value, encoding):
    printed = ENCODINGS[encoding](value)
    line = f"sent {printed} twice {printed}\n"
    stored = knowing([value]).blank(line.encode())
    shown = knowing([value]).mask_bytes(line.encode()).decode()
    assert len(stored) == len(line.encode())
    assert shown == knowing([value]).mask(line) == Secrets().mask_bytes(stored).decode()
    assert shown.count("***") == 2 and not remains(shown, printed)


@pytest.mark.parametrize("knowing", [Secrets, by_fingerprint])
@pytest.mark.parametrize("inner", ENCODINGS)
@pytest.mark.parametrize("before", ["", "{", '{"'])
def test_base64_of_an_encoded_value_is_masked(knowing, inner, before):
    printed = in_base64(before)(ENCODINGS[inner](KEY))
    stored = knowing([KEY]).blank(f"sent {printed}\n".encode()).decode()
    assert "***" in stored and not remains(stored, printed[16:-12])


@pytest.mark.parametrize("knowing", [Secrets, by_fingerprint])
def test_a_value_in_a_url_within_a_url_is_masked(knowing):
    line = f"to /login?next={quote(quote(KEY, safe=''), safe='')}&x=1"
    assert knowing([KEY]).mask(line) == "to /login?next=***&x=1"


LONG_KEY = "9c41e7d0b35fa8620e1d7c94b6a3f05827de4a1b"


@pytest.mark.parametrize("knowing", [Secrets, by_fingerprint])
@pytest.mark.parametrize("cut", range(1, len(LONG_KEY)))
def test_half_of_a_key_is_hidden_wherever_it_is_cut_or_wrapped(knowing, cut):
    box = f"| {LONG_KEY[:cut]}... |\n| {LONG_KEY[cut:]} |\n".encode()
    for text in (knowing([LONG_KEY]).blank(box), knowing([LONG_KEY]).mask_bytes(box)):
        assert sum(map(str.isalnum, text.decode())) <= len(LONG_KEY) / 2


@pytest.mark.parametrize("knowing", [Secrets, by_fingerprint])
@pytest.mark.parametrize("key", [LONG_KEY, LONG_KEY[:33]])
def test_a_key_that_comes_in_two_pieces_is_overwritten_whole(knowing, key):
    for cut in range(1, len(key) + 1):
        known = knowing([key])
        stored = known.blank(known.blank(f"is {key[:cut]}".encode()) + f"{key[cut:]}\n".encode())
        assert Secrets().mask_bytes(stored) == b"is ***\n"


@pytest.mark.parametrize("knowing", [Secrets, by_fingerprint])
def test_half_of_a_secret_stays_where_it_is_ordinary_words(knowing):
    line = b"project-training-results/ saved\n"
    assert knowing(["project-training-results/9c41e7d0b35fa8620e1d"]).blank(line) == line


def test_the_fingerprints_of_a_key_leave_16_characters_of_each_half_to_guess():
    key = LONG_KEY[:32]
    found = [Fingerprint.parse(each) for each in fingerprints([key], "")]
    samples = {each.sample.decode() for each in found}
    assert len(samples) == 2 and min(each.length for each in found) == 20
    assert [sum(sample in half for sample in samples) for half in (key[:20], key[-20:])] == [1, 1]


def test_base64_that_is_broken_into_lines_is_masked():
    value = "".join(f"{n * 37:x}Zq" for n in range(30))
    printed = base64.encodebytes(value.encode())
    assert not remains(Secrets([value]).mask_bytes(printed).decode(), printed.decode())


def test_the_fingerprints_of_all_forms_give_away_the_same_few_bytes():
    samples = [Fingerprint.parse(each).sample for each in fingerprints(["a1/B2 c3'D4\"e5&F6"], "")]
    assert len(samples) > 5
    assert len({byte for sample in samples for byte in sample} & set(b"acBDeF")) <= 3


def test_a_number_that_begins_like_a_value_in_hex_stays():
    line = b"tokens " + b"hf7abc9Q".hex()[:7].encode() + b"\n"
    assert Secrets(["hf7abc9Q"]).blank(line) == Secrets(["hf7abc9Q"]).mask_bytes(line) == line


RANDOM = "9f8a7c6d5e4b3a291807"
LABELLED = [
    "DB_PASSWORD={ab12}", "'password': '{ab12}'", 'say {"passwd":"{a b}"} ', "password: {abcd}",
    "PGPASSWORD={1234} psql", "DB_PASS={x}", "MY_TOKEN={ab12}", "--hf-token {abc} --lr 0.1",
    "postgres://me:{ab12}@db/x", "redis://:{p}@db", "GET /v1?api_key={ab12}&page=2",
    "Namespace(client_secret='{open sesame}', lr=0.1)", "f(password={p&s!1}, lr=0.1)",
    "aws_secret_access_key = {RANDOM}", "token={RANDOM}", "SERVICE_KEY={RANDOM}",
    "--service_key {RANDOM}", "'Authorization': 'Bearer {RANDOM}'", "X-Api-Key: {RANDOM}",
    "Authorization: Basic {bWU6YWIxMg==}", "using {hf_RANDOM}", "GET /a?sig={RANDOM}&b=1",
    r'"{\"accessToken\": \"{ab12}\"}"', "\x1b[32m'password'\x1b[0m: \x1b[32m'{ab12}'\x1b[0m",
]  # fmt: skip


@pytest.mark.parametrize("line", LABELLED)
def test_a_value_that_its_line_labels_is_masked_and_not_stored(line):
    before, _, rest = line.replace("RANDOM", RANDOM).rpartition("{")
    value, _, after = rest.partition("}")
    line, masked = f"{before}{value}{after}\n", f"{before}***{after}\n"
    assert Secrets().mask(line) == Secrets().mask_bytes(line.encode()).decode() == masked
    stored = Secrets().blank(line.encode())
    assert len(stored) == len(line) and value.encode() not in stored[len(before) :][: len(value)]
    assert Secrets().mask_bytes(stored).decode() == masked
    event = json.dumps({"message": line}).encode()
    wiped = Secrets().wipe(event)
    assert len(wiped) == len(event) and json.loads(wiped)
    assert wiped != event or "\\" in line or "\x1b" in line


def test_a_known_short_value_is_masked_beside_a_doubtful_name_only():
    assert Secrets(["abc"]).mask("abc service_key=abc key=abd") == "abc service_key=*** key=abd"


ORDINARY = [
    "step 5 | loss 2.41 | 48211 tokens/s | tokens: 4096 | 3.1 ms/token: ok | acc@1 0.7",
    "pad_token='<pad>', eos_token: </s>, bos_token=1, 'unk_token': '[UNK]', PAD_TOKEN=pad0",
    "token: 50256", "token='Hello' next_token=ab12", "token=extra_id_12", "AUDIO_TOKEN=<a1>",
    "loss_per_token=2.1 TIME_TO_FIRST_TOKEN=12ms FIRST_TOKEN=1e-05 forward_pass=12ms",
    "key=model.layers.0.q_proj SORT_KEY=top1 KEY=fc1", f"cache_key={RANDOM} '__key__': '{RANDOM}'",
    f"sample_token: {RANDOM}", f"Missing key: {RANDOM}", "KeyError: 'password'",
    "hub_token=None, use_auth_token=True, 'hub_token': '<HUB_TOKEN>', api_key=''",
    "    login(api_key=args.api_key, password=password, hf_token=tok)",
    '    api_key = os.environ["X"]', "    password = getpass()", "    if password == other:",
    "def connect(password: str, secret: bytes | None):", "export HF_TOKEN=$(cat t) A_SECRET=$B",
    "Invalid API key: please log in again", "Enter your password: ", "HF_TOKEN_PATH=/keys/hub",
    "tcp://n1:29500 http://n1:80/a@b ssh://me@n1", "Basic configuration is loaded",
    "task-specific-fine-tuning-run-2024 hf_hub_download_with_retries", "secret=/run/a/b.txt",
    "Give -e HF_TOKEN=VALUE", "the password is wrong", "PWD=/home/me OLDPWD=/tmp",
]  # fmt: skip


@pytest.mark.parametrize("line", ORDINARY)
def test_ordinary_output_stays(line):
    data = f"{line}\n".encode()
    assert Secrets().blank(data) == Secrets().mask_bytes(data) == data


@pytest.mark.parametrize(
    "line", [f"token={RANDOM} x", f"a hf_{RANDOM}{RANDOM} b", "password=ab12cd", "api_key=None"]
)
def test_a_line_is_stored_the_same_wherever_it_is_split(line):
    data = f"{line}\n".encode()
    for cut in range(len(data)):
        assert Secrets().blank(Secrets().blank(data[:cut]) + data[cut:]) == Secrets().blank(data)


FILES = {
    ".cache/huggingface/token": "made-up-1\n",
    ".cache/huggingface/stored_tokens": "[laptop]\nhf_token = made-up-2\n",
    ".netrc": 'machine a.test login me password made-up-3\nmachine b.test\n password "made up 4"',
    ".aws/credentials": "[default]\nregion = nowhere-1\naws_secret_access_key = made/up+5\n",
    ".git-credentials": "https://me:made%2Fup6@git.test\n",
    "job/.env": "export A_TOKEN='made-up-7' # mine\nSORT_KEY=accuracy\nDB=x://me:made-up-8@db\n",
    "job/named": "made up 9\n",
    "cloud.json": json.dumps({"project": "my-project", "private_key": "made-up-10\nmade-up-11"}),
    "words": "ordinary\nwords\n",
}


def test_the_usual_files_are_read(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    variables = {
        "HOME": str(tmp_path),
        "DB_PASSWORD_FILE": "named",
        "GOOGLE_APPLICATION_CREDENTIALS": "~/cloud.json",
        "RARE_TOKEN_FILE": "~/words",
    }
    found = set(credential_files.secrets(variables, str(tmp_path / "job")))
    assert {value for value in found if not value.startswith("me:")} == {
        *("made-up-1", "made-up-2", "made-up-3", "made up 4", "made/up+5", "made%2Fup6"),
        *("made/up6", "made-up-7", "made-up-8", "made up 9", "made-up-10\nmade-up-11"),
    }


def test_a_pipe_a_large_file_and_a_disk_that_hangs_are_passed_over(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / ".env")
    (tmp_path / "large").write_text("x" * (1 << 20))
    (tmp_path / "token").write_text("made-up-1")
    variables = {"HOME": str(tmp_path), "A_TOKEN_FILE": "large", "B_TOKEN_FILE": "token"}
    assert credential_files.secrets(variables, str(tmp_path)) == ["made-up-1"]
    answers, read = threading.Event(), credential_files._text
    monkeypatch.setattr(credential_files, "_LIMIT", 0.5)
    monkeypatch.setattr(
        credential_files, "_text", lambda p: ("netrc" not in p or answers.wait()) and read(p)
    )
    try:
        assert credential_files.secrets(variables, str(tmp_path)) in (["made-up-1"], [])
    finally:
        monkeypatch.undo()
        answers.set()


@pytest.mark.parametrize("end", ['")', ""])
def test_a_key_in_a_stacks_line_is_masked_even_if_the_line_was_cut(end):
    line = 'login(os.getenv("API_TOKEN", "{}' + end
    frame = Frame("train.py", 3, "main", True, line.format(LONG_KEY))
    assert frame.shown_source == line.format("***")
