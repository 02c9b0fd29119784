"""`load_job`, whose options are the keys of ranktop.toml."""

from pathlib import Path

import pytest

from ranktop.launchers import Host, UserError, load_job
from ranktop.tui._cli.loading import job_from
from ranktop.tui._cli.parser import parse

SETTINGS = """
[clusters.lab]
hosts = "a,b"
[jobs.train]
command = "train.py --lr 1"
env = { OLD = 1 }
sync = true
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ranktop.toml").write_text(SETTINGS)
    return tmp_path


def test_keywords_mean_what_the_command_line_does():
    job = load_job("train", cluster="lab", command=["--resume"], env={"SEED": 1}, gpus=range(2))
    line = "run -j train -c lab -e SEED=1 --gpus 0-1 -- --resume"
    assert job == job_from(parse(line.split()))
    assert (job.command, job.env) == (
        ("train.py", "--lr", "1", "--resume"),
        {"OLD": "1", "SEED": "1"},
    )


def test_false_overrides_the_file_and_none_does_not():
    assert (load_job("train", sync=False).sync, load_job("train", sync=None).sync) == (False, True)


def test_hosts_may_be_objects():
    hosts = (Host("a", 2), Host("b", gpus=(1,)))
    assert load_job("train", cluster="lab", hosts=hosts).hosts == hosts


@pytest.mark.parametrize(
    "options",
    [{"hostfile": Path("hosts"), "command": "t.py"}, {"command": "mpirun -hostfile hosts t.py"}],
)
def test_another_folder_has_its_own_settings_and_paths(project, options):
    (project / "other").mkdir()
    (project / "other/hosts").write_text("c slots=2")
    (project / "other/ranktop.toml").write_text('[defaults]\nname = "other"\nssh_config = "none"')
    job = load_job(folder="other", **options)
    assert (job.name, job.cwd, job.hosts) == ("other", str(project / "other"), (Host("c", 2),))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"nproc_per_nod": 2}, "unknown key 'nproc_per_nod'. Did you mean nproc_per_node"),
        ({"nproc_per_node": 0}, "nproc-per-node: '0' is not a whole number"),
        ({"nproc_per_node": [1, 2]}, "nproc_per_node takes one value"),
        ({"sync": "yes"}, "sync must be true or false"),
        ({"env": {"A": None}}, "env.A must be a string or a number"),
        ({"hosts": {"a", "b"}}, "hosts must be a string or a number, not set"),
        ({"hosts": []}, "host list is empty"),
        ({"hosts": [Host("a"), "b"]}, "Host objects"),
        ({"hosts": [Host("-oProxyCommand=x")]}, "is not a host name"),
        ({"hosts": "a", "node": {"b": {"gpus": 0}}}, "b is given settings"),
        ({"node": {"localhost": {"gpu": 0}}}, "Did you mean gpus"),
        ({"job": "trian"}, "Did you mean train"),
        ({"command": None}, "name a script or a command"),
        ({"command": "t.py 'open"}, "no closing quotation"),
        ({"folder": "nowhere"}, "nowhere is not a folder"),
    ],
)
def test_a_wrong_option_is_named(options, problem):
    with pytest.raises(UserError, match=problem):
        load_job(**{"command": "t.py", **options})


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('version = "1"', "reads 1 as version, not '1'"),
        ("version =\xa01", "line 1.*no-break spaces"),
        ('[jobs.train]\ncommand = ""', r"\[jobs.train\] has no command"),
    ],
)
def test_a_slip_in_the_file_is_named(project, text, problem):
    (project / "ranktop.toml").write_text(text, "utf-8")
    with pytest.raises(UserError, match=problem):
        load_job("train")
