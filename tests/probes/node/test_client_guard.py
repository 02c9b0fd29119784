"""A later attempt never destroys a checkpoint unread through a command or s3torchconnector."""

import os
import pickle
import sys
import time

import pytest

from ranktop.probes._node.checkpoints.clients import stand_ins, tools
from ranktop.probes._node.checkpoints.clients.lines import Line
from tests.cluster.needs import oldest_python
from tests.probes.node.test_checkpoint_guard import Retry

# A client whose store is a folder. It knows the commands that ranktop gives, and logs the others.
AWS = """
import json, os, shutil, sys, time
words = sys.argv[1:]
if "--profile" not in words:
    sys.exit("no login")
def local(word):
    return word.replace("s3://", os.environ["HOME"] + "/store/")
if "list-objects-v2" in words:
    top, rows = local(f"s3://{words[-3]}/"), []
    for path in (os.path.join(f, n) for f, _, names in os.walk(top) for n in names):
        when = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(os.path.getmtime(path)))
        rows.append({"Key": path[len(top):], "Size": os.path.getsize(path), "LastModified": when})
    print(json.dumps({"Contents": [row for row in rows if row["Key"].startswith(words[-1])]}))
elif words[-1] == "-":
    sys.stdout.buffer.write(open(local(words[-2]), "rb").read())
elif "--only-show-errors" in words:
    if "/full/" in words[-1]:
        sys.exit(1)
    os.makedirs(os.path.dirname(local(words[-1])), exist_ok=True)
    shutil.copy(local(words[-2]), local(words[-1]))
else:
    print("ran", sys.stdin.read(), "stand-ins" in os.environ["PATH"], end=";")
    sys.exit(3)
"""
# The same store behind s5cmd's commands. `run` prints what it gets, as it comes.
S5CMD = """
import json, os, shutil, sys, time
words, store = sys.argv[1:], os.environ["HOME"] + "/store/"
paths = [word.replace("s3://", store).rstrip("*") for word in words[-2:]]
if "run" in words:
    for command in sys.stdin if words[-1] == "run" else open(words[-1]):
        print(command, end="", flush=True)
elif "ls" in words and os.path.isfile(paths[-1]):
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(os.path.getmtime(paths[-1])))
    size, key = os.path.getsize(paths[-1]), words[-1].rstrip("*")
    print(json.dumps({"key": key, "type": "file", "size": size, "last_modified": when}))
elif "cat" in words:
    sys.stdout.buffer.write(open(paths[-1], "rb").read())
elif "cp" in words:
    if "/full/" in words[-1]:
        sys.exit(1)
    os.makedirs(os.path.dirname(paths[1]), exist_ok=True)
    shutil.copy(*paths)
"""
CONNECTOR = """
import os, shutil, types
def at(bucket, key):
    os.makedirs(os.path.dirname(path := f"{os.environ['HOME']}/store/{bucket}/{key}"), 0o700, True)
    return path
class Native:
    def head_object(self, *place):
        info = os.stat(at(*place))
        return types.SimpleNamespace(size=info.st_size, last_modified=int(info.st_mtime))
    def copy_object(self, *places): shutil.copy(at(*places[:2]), at(*places[2:]))
class S3Client:
    _client = Native()
    def put_object(self, bucket, key): open(at(bucket, key), "w").close()
    def delete_object(self, bucket, key): os.unlink(at(bucket, key))
    def copy_object(self, src_bucket, src_key, dst_bucket, dst_key): pass
"""


class WithClient(Retry):
    def __init__(self, folder):
        super().__init__(folder)
        self.store, self.client = folder / "store/b", folder / "bin/aws"
        self.client.parent.mkdir()
        self.client.write_text(f"#!{os.path.realpath(sys.executable)} -IS\n{AWS}")
        self.client.chmod(0o755)
        self.env["PATH"] = f"{self.client.parent}:/usr/bin:/bin"
        (self.cwd / "out").mkdir()
        (self.cwd / "out/a.pt").write_text("new")

    def stored(self, *names, minutes_ago=30):
        for name in names:
            (path := self.store / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps("old"))
            os.utime(path, (time.time() - 60 * minutes_ago,) * 2)

    def shell(self, *lines, before="", python=sys.executable):
        text = "".join(f"echo in | aws --profile p {line}; echo $?\n" for line in lines)
        (self.cwd / "job.sh").write_text(text)
        return self.do(f"{before}\nos.system('sh job.sh')", python)

    def kept(self):
        top = self.store / ".ranktop-kept/run/before-attempt-2"
        return sorted(str(path.relative_to(top)) for path in top.rglob("*") if path.is_file())


@pytest.fixture
def retry(tmp_path):
    return WithClient(tmp_path)


def test_each_command_goes_ahead_as_it_would_have_and_keeps_what_it_destroys(retry):
    lines = {
        "cp/a.pt": "s3 cp out/a.pt s3://b/cp/a.pt --acl private",
        "dir/a.pt": "s3 cp --quiet out/a.pt s3://b/dir/",
        "pipe/a.pt": "s3 cp - s3://b/pipe/a.pt",
        "sync/a.pt": "s3 sync out s3://b/sync",
        "rest/b.pt": "s3 sync --delete out s3://b/rest",
        "moved/a.pt": "s3 mv s3://b/moved/a.pt here.pt",
        "within/a.pt": "s3 cp --recursive s3://b/safe s3://b/within",
        "rm/a.pt": "s3 rm s3://b/rm/a.pt",
        "tree/x/a.pt": "s3 rm --recursive s3://b/tree",
        "api/a.pt": "s3api delete-object --bucket b --key api/a.pt",
    }
    harmless = [
        "s3 rm --dryrun s3://b/safe/a.pt",
        "s3 rm --recursive s3://b/safe --exclude '*' --include '*.log'",
        "s3 cp --quiet s3://b/safe/a.pt --no-progress here.pt",
        "s3 rm s3://b/older.pt",
    ]
    retry.stored(*lines, "tree/x/config.json", "safe/a.pt", "sync/b.pt", "tree-2/a.pt")
    retry.stored("older.pt", minutes_ago=600)
    out = retry.shell(*lines.values(), *harmless, python=oldest_python())
    assert out == "ran in\n False;3\n" * (len(lines) + len(harmless))
    assert retry.kept() == sorted([*lines, "tree/x/config.json"])
    assert {e["path"] for e in retry.events("setaside")} == {f"s3://b/{n}" for n in retry.kept()}


@pytest.mark.parametrize(("loaded", "kept"), [("old", []), ("of another size", ["run/a.pt"])])
def test_a_job_that_has_loaded_a_download_is_left_alone(retry, loaded, kept):
    retry.stored("run/a.pt")
    before = (
        "os.system('aws --profile p s3 sync s3://b/run got </dev/null'); os.mkdir('got')\n"
        f"pathlib.Path('got/a.pt').write_bytes(pickle.dumps({loaded!r})); load('got/a.pt')"
    )
    retry.shell("s3 cp out/a.pt s3://b/run/a.pt", before=before)
    assert retry.kept() == kept


def test_a_command_is_refused_if_the_store_takes_no_copy(retry):
    retry.stored("full/a.pt")
    out = retry.shell("s3 rm s3://b/full/a.pt")
    assert "can't keep the earlier checkpoint s3://b/full/a.pt" in out and "ran " not in out


@pytest.fixture
def s5cmd(retry):
    client = retry.client.with_name("s5cmd")
    client.write_text(f"#!{os.path.realpath(sys.executable)} -IS\n{S5CMD}")
    client.chmod(0o755)


@pytest.mark.parametrize(
    "line",
    ["run list", "run <list", "run /dev/stdin <list", "run <(cat list)", "run < <(cat list)"],
)
def test_s5cmd_keeps_what_its_list_of_commands_destroys(retry, s5cmd, line):
    retry.stored("a.pt", "b.pt", "c.pt")
    commands = "rm s3://b/a.pt\ncp 'unclosed\n# rm s3://b/c.pt\ncp out/a.pt s3://b/b.pt"
    (retry.cwd / "list").write_text(commands)
    out = retry.do(f"subprocess.run(['bash', '-c', 's5cmd {line}'])", oldest_python())
    assert (out, retry.kept()) == (commands, ["a.pt", "b.pt"])


def test_s5cmd_gets_each_command_as_it_comes_and_none_that_is_refused(retry, s5cmd):
    retry.stored("a.pt", "full/a.pt")
    out = retry.do("""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(["s5cmd", "run"], **pipes) as client:
            for name in (b"full/a.pt", b"a.pt"):
                client.stdin.write(b"rm s3://b/%s\\n" % name)
                print(client.stdout.readline().decode(), end="")
    """)
    assert "can't keep the earlier checkpoint s3://b/full/a.pt" in out
    assert "rm s3://b/full" not in out and "rm s3://b/a.pt" in out
    assert retry.kept() == ["a.pt"]


def test_the_guard_of_s5cmd_waits_for_a_slow_input_and_ends_with_its_client(retry, s5cmd):
    out = retry.do("""
        readable, writable = os.pipe()
        os.set_blocking(readable, False)
        pipes = {"stdin": readable, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(["s5cmd", "run"], **pipes) as client:
            for command in (b"ls one\\n", b"ls two\\n"):
                os.write(writable, command)
                print(client.stdout.readline().decode(), end="")
            client.terminate()
            print(client.stderr.read())
    """)
    assert out == "ls one\nls two\nb''\n"


def test_python_may_start_the_client_by_its_path(retry):
    retry.stored("a.pt")
    words = [str(retry.client), "--profile", "p", "s3", "rm", "s3://b/a.pt"]
    retry.do(f"subprocess.run({words}, input=b'')")
    assert retry.kept() == ["a.pt"]


def test_a_client_in_python_is_guarded_wherever_a_script_finds_it(retry):
    retry.stored("a.pt", "full/a.pt")
    retry.client.write_text(retry.client.read_text().replace(" -IS\n", "\n", 1))
    line = f"{retry.client} --profile p s3 rm s3://b/$0 </dev/null"
    out = retry.do(f"for n in 'a.pt', 'full/a.pt': subprocess.run(['sh', '-c', {line!r}, n])")
    assert (retry.kept(), out.count("ran "), out.count("can't keep")) == (["a.pt"], 1, 1)


def test_a_first_attempt_has_no_stand_ins_and_one_outlasts_its_attempt(retry, monkeypatch):
    assert retry.run("import shutil; print(shutil.which('aws'))") == f"{retry.client}\n"
    monkeypatch.setenv("XDG_CACHE_HOME", str(retry.cwd))
    path = stand_ins.changes(str(retry.client.parent), "/nowhere")["PATH"]
    assert [os.listdir(folder) for folder in path.split(":")] == [["aws"], ["aws"]]
    script = (
        "import subprocess; subprocess.run('aws --profile p s3 rm s3://b/a'.split(), input=b'')"
    )
    assert retry.run(script, PATH=f"{path}:/bin") == "ran  False;"


def test_s3torchconnector_is_guarded(retry):
    retry.stored("a.pt", "b.pt", "c.pt", "d.pt")
    (retry.cwd / "s3torchconnector").mkdir()
    (retry.cwd / "s3torchconnector/_s3client.py").write_text(CONNECTOR)
    retry.do("""
        from s3torchconnector._s3client import S3Client
        S3Client().put_object("b", "a.pt"), S3Client().delete_object("b", key="b.pt")
        S3Client().copy_object("b", "d.pt", dst_bucket="b", dst_key="c.pt")
    """)
    assert retry.kept() == ["a.pt", "b.pt", "c.pt"]


@pytest.mark.parametrize(
    ("command", "kind", "deletes_the_rest", "login"),
    [
        ("s5cmd --endpoint-url u sync --delete a s3://b/", "sync", True, "--endpoint-url u"),
        ("rclone --s3-no-head sync a r:b --config=c", "sync", True, "--s3-no-head --config=c"),
        ("rclone --s3-region x copy a r:b -n", "", False, "--s3-region x"),
        ("gsutil -o x=y -m rsync -rd a gs://b", "sync", True, "-o x=y"),
        ("gcloud storage rm -r gs://b/a --project p", "remove", False, "--project p"),
        ("mc mirror --overwrite a m/b", "sync", False, ""),
    ],
)
def test_a_line_is_read_by_its_clients_rules(command, kind, deletes_the_rest, login):
    tool, *words = command.split()
    line = Line(tool, words)
    assert (line.kind, line.deletes_the_rest, line.login) == (kind, deletes_the_rest, login.split())


@pytest.mark.parametrize(
    ("tool", "head", "answer"),
    [
        ("s5cmd", "s3://", '{"key":"s3://b/d/a.pt","type":"file","size":3,"last_modified":"@Z"}'),
        ("mc", "m/", '{"key":"a.pt","type":"file","size":3,"lastModified":"@Z","url":"h/b/d/"}'),
        (
            "rclone",
            "r,secret=x:",
            '[{"Path":"a.pt","Size":3,"ModTime":"1970-01-01T02:01:00+02:00"}]',
        ),
        ("gcloud", "gs://", "   3  @Z  gs://b/d/a.pt\nTOTAL: 1 objects"),
    ],
)
def test_each_clients_listing_is_understood(tool, head, answer, monkeypatch):
    text = answer.replace("@", "1970-01-01T00:01:00").encode()
    monkeypatch.setattr(tools.Client, "_run", lambda *_, **__: text)
    client = tools.Client(tool, Line(tool, []), head)
    assert client.listing("b/d") == [("b/d/a.pt", 3, 60)]
    assert "secret" not in client.url("b")
