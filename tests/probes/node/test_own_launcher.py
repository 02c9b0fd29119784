"""Which scripts are certain to start ranks of their own."""

import textwrap

import pytest

from ranktop.probes._node.checks import own_launcher

SPAWN = """
    import os, torch.distributed as dist, torch.multiprocessing as mp
    def setup(rank):
        os.environ["RANK"] = str(rank)
        dist.init_process_group("gloo")
    def work(rank):
        setup(rank)
    def helper(rank):
        pass
    if __name__ == "__main__":
        {}
"""


def found(folder, name, text, *command):
    (folder / name).write_text(textwrap.dedent(text))
    launcher = own_launcher.find(str(folder), list(command))
    return launcher and (launcher["name"], launcher["line"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("set -e\n# it's a comment\ntorchrun --standalone t.py", ("torchrun", 3)),
        ("A=1 B='x y' \\\n  exec /env/bin/torchrun \\\n t.py 2>&1 | tee log", ("torchrun", 1)),
        ("cd src && python3 -u -m torch.distributed.run t.py", ("torch.distributed.run", 1)),
        ('"$PYTHON" -m torch.distributed.launch t.py', ("torch.distributed.launch", 1)),
        ("if [ $# = 0 ]; then\n exit 1\nfi\naccelerate launch t.py", ("accelerate launch", 4)),
        ("exec >log\nN=$(nproc --all)\ndeepspeed --num_gpus $N t.py", ("deepspeed", 3)),
        ("# torchrun t.py\npython t.py --deepspeed ds.json", None),
        ('echo "use\ntorchrun t.py"', None),
        ("cat <<END\ntorchrun t.py\nEND", None),
        ("if [ -n $MULTI ]; then\n torchrun t.py\nelse\n python t.py\nfi", None),
        ("[ -n $MULTI ] && torchrun t.py", None),
        ("[ -n $ONE ] && exec python t.py\ntorchrun t.py", None),
        ("train() {\n torchrun t.py\n}\npython t.py", None),
        ("function train {\n torchrun t.py\n}\npython t.py", None),
        ("case $1 in\n many) torchrun t.py;;\nesac", None),
        ("torchrun --nnodes $WORLD_SIZE --node-rank $RANK t.py", None),
        ("accelerate config default\npython t.py", None),
    ],
)
def test_in_a_shell_script(tmp_path, text, expected):
    assert found(tmp_path, "run.sh", text, "bash", "-e", "run.sh") == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("mp.spawn(work, nprocs=torch.cuda.device_count())", "mp.spawn"),
        (
            "subprocess.run([sys.executable, '-m', 'torch.distributed.run', x])",
            "torch.distributed.run",
        ),
        ("os.system(f'torchrun --nproc-per-node {n} t.py')", "torchrun"),
        ("mp.spawn(helper, nprocs=2)", None),
        ("mp.spawn(work, nprocs=1)", None),
        ("setup(0); mp.spawn(work, nprocs=2)", None),
        ("mp.spawn(work, nprocs=2) if many else work(0)", None),
        ("mp.spawn(work, args=(os.environ['RANK'],), nprocs=2)", None),
        ("mp.spawn(", None),
    ],
)
def test_in_python(tmp_path, line, expected):
    for command in (["job.py"], ["-m", "job"], ["/env/bin/python3", "job.py"]):
        launcher = found(tmp_path, "job.py", SPAWN.format(line), *command)
        assert launcher == (expected and (expected, 11))


def test_a_program_is_read_only_if_it_is_a_shell_script(tmp_path):
    assert found(tmp_path, "go", "#!/usr/bin/env bash\ntorchrun t.py", "./go") == ("torchrun", 2)
    assert found(tmp_path, "go", "#!/usr/bin/perl\ntorchrun t.py", "./go") is None


def test_a_module_option_without_a_name_starts_no_ranks(tmp_path):
    assert own_launcher.find(str(tmp_path), ["python", "-m"]) is None
