"""Fixes as export lines, and in ranktop.toml."""

import subprocess

import pytest

from ranktop.launchers._config.save_fix import export_lines, save
from ranktop.launchers._config.settings import Settings
from ranktop.launchers._config.variables import beyond, folded, parse_variables, variable_words
from ranktop.launchers._errors import UserError
from ranktop.launchers._spec.hosts import Host
from ranktop.launchers._spec.job import Job
from ranktop.launchers._store.folder import RunFolder
from ranktop.probes._findings import Fix

AWKWARD = "a b'$(touch x)\"; ="
BY_HOST = Fix("f", "F", "fix", "none", True, env={"*": {"ALL": AWKWARD}, "n.1": {"OWN": "1"}})


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKTOP_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    hosts = (Host("n.1"), Host("n2"))
    return lambda *table: Job(("t.py",), "/p", hosts, source=str(tmp_path), table=table)


@pytest.mark.parametrize(("host", "own"), [("n.1", "1"), ("n2", "")])
def test_the_same_export_lines_serve_each_node(job, tmp_path, host, own):
    lines = export_lines(RunFolder.create(job()).latest(), [BY_HOST])
    script = "\n".join([f"hostname() {{ echo {host}; }}", *lines, 'printf %s "$ALL|$OWN"'])
    assert (
        subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True) == f"{AWKWARD}|{own}"
    )


@pytest.mark.parametrize(
    "env", ['env = { OLD = "1", ALL = "x" }', 'env = ["OLD=1", "ALL=x"]', "[jobs.t.env]\nOLD = 1"]
)
def test_saving_keeps_the_rest_of_the_file(job, tmp_path, env):
    path = tmp_path / "ranktop.toml"
    path.write_text(f'# mine\n[jobs.t]\ncommand = "t.py"  # why\n{env}\n\n[jobs.u]\nname = "u"\n')
    save(job("jobs", "t"), [BY_HOST])
    jobs = Settings([path]).jobs
    assert jobs["t"]["env"] == ["OLD=1", f"ALL={AWKWARD}"] and "env" not in jobs["u"]
    assert jobs["t"]["node"] == {"n.1": {"env": ["OWN=1"]}}
    assert "# mine" in path.read_text() and "# why" in path.read_text()


def test_without_a_table_it_is_saved_for_its_hosts_alone(job, tmp_path):
    secret = Fix("s", "S", "fix", "none", True, env={"*": {"HF_TOKEN": "abc", "GONE": None}})
    told = save(job(), [BY_HOST, secret])
    (defaults,) = Settings([tmp_path / "ranktop.toml"]).defaults
    assert list(defaults) == ["node"] and defaults["node"]["n2"] == {"env": [f"ALL={AWKWARD}"]}
    assert told[1] == "It can't hold the secret HF_TOKEN, that GONE is unset"


def test_a_file_that_would_break_is_left_alone(job, tmp_path):
    path, text = tmp_path / "ranktop.toml", '[defaults]\nhosts = "other"\n'
    path.write_text(text)
    with pytest.raises(UserError, match="is unchanged"):
        save(job(), [BY_HOST])
    assert path.read_text() == text and not list(tmp_path.glob(".ranktop*"))


def test_variables_are_read_as_they_are_written():
    env = {"*": {"A": "=x:y=z", "B": None}, "me@n1:2222": {"C": AWKWARD, "D": None}}
    assert parse_variables(variable_words(env)) == env


def test_the_form_says_a_variable_once_and_keeps_a_fix_that_is_only_added_to():
    offered = folded([{"a": {"X": "1", "Y": "1"}, "b": {"X": "1", "Y": "2"}}], ["a", "b"])
    assert variable_words(offered) == ["X=1", "a:Y=1", "b:Y=2"]
    assert beyond(parse_variables(["X=1", "a:Y=1", "b:Y=2", "Z=3"]), offered) == {"*": {"Z": "3"}}
    assert beyond(parse_variables(["X=2", "a:Y=1", "b:Y=2"]), offered) is None


def test_a_secret_is_known_by_its_value_too(job, monkeypatch):
    env = {"HTTPS_PROXY": "http://ann:pw@proxy:80", "MAX_TOKENS": "4096"}
    fix = Fix("s", "S", "fix", "none", True, env={"*": env})
    assert export_lines(RunFolder.create(job()).latest(), [fix]) == [
        "# HTTPS_PROXY is a secret: set it yourself",
        "export MAX_TOKENS=4096",
    ]
    monkeypatch.setenv("HF_TOKEN", "abc")
    assert variable_words(parse_variables(["HF_TOKEN"])) == ["HF_TOKEN"]


@pytest.mark.parametrize(
    "text",
    [
        'jobs.t.command = "t.py"\njobs.t.node.n2.env.ALL = "x"\n\n# next\n[jobs.u]\n',
        'jobs.t.command = "t.py"\njobs.t.name = "t"\n\n# next\n[jobs.u]\n',
        '[jobs]\nt = { command = "t.py" }\n\n# next\n[jobs.u]\n',
        "[jobs.t.node.n2]\ngpus = 1\n\n# next\n[jobs.u]\n[jobs.t.env]\nOLD = 1\n",
        '[jobs.t]\nenv.OLD = "1"\nnode.n2.env = "ALL=x"\n\n# next\n[jobs.u]\n',
        '[jobs.t]\nenv = [\n  "OLD=1",  # why\n]\n\n# next\n[jobs.u]\n',
        '[jobs.t]\r\nhosts = "n2"\r\nspare = "n.1"\r\n\r\n# next\r\n[jobs.u]\r\n',
    ],
)
def test_saving_takes_a_file_as_it_is_written(job, tmp_path, text):
    path = tmp_path / "ranktop.toml"
    path.write_bytes(text.encode())
    save(job("jobs", "t"), [BY_HOST])
    saved, after = Settings([path]).jobs["t"], path.read_bytes().decode()
    assert [*saved["env"], *saved["node"].get("n2", {}).get("env", ())][-1] == f"ALL={AWKWARD}"
    assert saved["node"]["n.1"] == {"env": ["OWN=1"]}
    assert after.count("#") == text.count("#") and after.count("\r\n") >= text.count("\r\n")
    assert Settings([path]).jobs["u"].keys() == {"name", "source"}
