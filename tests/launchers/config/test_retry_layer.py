"""A retry takes every option of `run`, and changes the command's arguments."""

import argparse
import shlex

import pytest

from ranktop.launchers import UserError
from ranktop.launchers._config.job_parser import job_option_parser
from ranktop.launchers._config.retry_layer import retry_request
from ranktop.launchers._retry.request import next_request
from ranktop.launchers._spec.job import describe_changes
from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._store.state import AttemptState
from ranktop.tui._cli.loading import job_from
from ranktop.tui._cli.parser import build_parser, parse, retry_options

SETTINGS = """
[clusters.own]
hosts = "a,b"
node.b.python = "/b/python"
[clusters.other]
hosts = "x,y"
setup = "module load x"
node.y.env.K = "1"
"""
# For the options whose metavar or choices don't give a value.
VALUES = {
    "hosts": "a,c", "hostfile": "hosts.txt", "gpus": "1", "launcher": "torchrun", "env": "A=1",
    "ssh_config": "none", "spare": "s", "retry_args": "--resume", "launcher_arg": "--tee=3",
    "max_log_size": "1.5G",
}  # fmt: skip
BEFORE = {
    "launcher_arg": "--launcher torchrun", "launcher_program": "--launcher mpirun",
    "spare": "--max-restarts 1", "keep_allocation": "--slurm", "nodes": "--slurm",
}  # fmt: skip


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKTOP_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "srun").touch(0o700)
    (tmp_path / "hosts.txt").write_text("a\nc\n")
    (tmp_path / "ranktop.toml").write_text(SETTINGS)


def launched(line):
    return job_from(parse(["run", *shlex.split(line)]))


def retried(job, *lines):
    attempt = RunFolder.create(job).latest()
    for line in lines:
        options = retry_options(parse(["retry", *shlex.split(line)]))
        request = retry_request(AttemptState.load(attempt), [], options)
        attempt = attempt.run.add_attempt(attempt.number + 1, request)
    return attempt.job


def test_retry_has_every_option_that_run_has():
    commands = build_parser()._subparsers._group_actions[0].choices
    of_run, of_retry = (commands[name]._option_string_actions for name in ("run", "retry"))
    assert not of_run.keys() - of_retry.keys()


@pytest.mark.parametrize(
    "action",
    [a for a in job_option_parser()._actions if a.dest not in ("name", "batch")],
    ids=lambda a: a.dest,
)
def test_an_option_does_in_a_retry_what_it_does_at_a_launch(action):
    key = action.dest
    value = VALUES.get(key) or (action.choices or ["2"])[-1]
    option = action.option_strings[-1] + ("" if action.nargs == 0 else f"={value}")
    places = key in ("hosts", "hostfile", "slurm", "nodes", "partition", "account", "time")
    base = BEFORE.get(key, "" if places or key == "slurm_arg" else "-H a,b")
    first, wanted = launched(f"{base} t.py"), launched(f"{base} {option} t.py")
    if key == "retry_args":
        wanted = next_request(RunFolder.create(wanted).latest().request, wanted, [], None).job
    assert retried(first, option) == wanted != first
    assert describe_changes(first, wanted)


@pytest.mark.parametrize(
    ("command", "retry", "expected"),
    [
        ("t.py --lrr 3", "--replace-args -- --lr 3", "t.py --lr 3"),
        ("t.py --lrr 3", "--replace-args", "t.py"),
        ("-m pkg.t a.py", "--replace-args -- b", "-m pkg.t b"),
        ("python -u t.py a", "--replace-args -- b", "python -u t.py b"),
        ("uv run --frozen t.py a", "--replace-args -- b", "uv run --frozen t.py b"),
        ("bash run.sh a", "--replace-args -- b", "bash run.sh b"),
        ("./train --config a.py -m 3", "--replace-args -- b", "./train b"),
        ("t.py --lr -1 --n=2 --fast", "--remove-arg --lr --remove-arg --n", "t.py --fast"),
        ("t.py --multirun lrr=3 n=2", "--remove-arg lrr -- lr=3", "t.py --multirun n=2 lr=3"),
        ("t.py --multirun n=2", "--remove-arg --multirun", "t.py n=2"),
        ("t.py a", "--replace-command -- u.py b", "u.py b"),
    ],
)
def test_arguments_are_replaced_or_removed(command, retry, expected):
    assert retried(launched(command), retry).command == tuple(expected.split())


@pytest.mark.parametrize("earlier", [(), ("-- -v",)])
def test_retry_args_outlast_a_replacement_until_they_are_removed(earlier):
    job = launched("--retry-args '--resume last' t.py -a")
    assert retried(job, *earlier, "--replace-args -- -b").command[1:] == ("-b", "--resume", "last")
    assert retried(job, *earlier, "--remove-arg --resume", "--replace-args").command == ("t.py",)


def test_a_new_setting_outranks_a_hosts_own_and_can_be_reset():
    job = launched("-c own --no-check --grace 5 -e CUDA_VISIBLE_DEVICES=0 t.py")
    after = retried(job, "--python /new --reset no-check --reset grace --gpus-on a=1")
    assert describe_changes(job, after) == [
        "ranks on a: default → 1",
        "checks: on",
        "--gpus on a: none → 1",
        "--python on a: none → /new",
        "--python on b: /b/python → /new",
        "--grace: 5 → none",
        "a: CUDA_VISIBLE_DEVICES is no longer set",
    ]


def test_a_retry_moves_to_another_cluster():
    job = retried(launched("-c own t.py"), "-c other -e MASTER_PORT=1234")
    assert [host.name for host in job.hosts] == ["x", "y"]
    assert (job.setup, job.env_on("y"), job.master_port) == ("module load x", {"K": "1"}, 1234)


def test_the_changes_hide_secrets():
    job = launched("t.py --api-key abcd1234efgh5678")
    line = "--setup 'export HF_TOKEN=zzzz9999yyyy' --replace-args -- --api-key qqqq7777rrrr"
    told = "\n".join(describe_changes(job, retried(job, line)))
    assert "--setup: none → export HF_TOKEN=" in told
    assert not any(secret in told for secret in ("abcd1234", "zzzz9999", "qqqq7777"))


@pytest.mark.parametrize(
    ("retry", "error"),
    [
        ("--name x", "because a run keeps its id, t-1"),
        ("-j x", "because a run's attempts are all of one job"),
        ("--remove-arg --lrr", "has no argument '--lrr'. It has: --lr"),
        ("--reset nothing", "name a long option"),
        ("--reset hosts", "no default to go back to"),
        ("--gpus-on z=1", "z: not among this job's hosts"),
        ("-e a:MASTER_PORT=1", "the same on all hosts"),
        ("--replace-command", "takes the whole new command"),
        ("--replace-command -- torchrun t.py", "would place the ranks anew"),
    ],
)
def test_what_cannot_change_says_why(retry, error):
    with pytest.raises(UserError, match=error):
        retried(launched("-H a t.py --lr 1"), retry)


def test_thousands_of_variables_never_reach_argparse_one_by_one(monkeypatch):
    counts, parse_known = [], argparse.ArgumentParser.parse_known_args

    def counting(parser, words, *rest):
        counts.append(len(words))
        return parse_known(parser, words, *rest)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", counting)
    job = launched(" ".join(f"-e V{n}={n}" for n in range(3000)) + " train.py")
    assert (len(job.env), job.env["V2999"]) == (3000, "2999") and max(counts) < 10
