"""Small jobs with real habits, and where ranktop is meant to treat one otherwise than torchrun.

A job's own lines begin with "> ". `say` writes one in a single call, because under torchrun all
ranks share one pipe.
"""

from typing import NamedTuple

PRELUDE = """\
import atexit, os, signal, subprocess, sys, threading, time
RANK = os.environ.get("RANK")
def say(*words): os.write(1, " ".join(map(str, (">", *words))).encode() + b"\\n")
def save(name, text="saved"):
    with open(name, "w") as file: file.write(text)
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.02)
def ready(): save(f"ready-{RANK}")
"""


class Difference(NamedTuple):
    aspect: str  # "lines", "files" or "succeeded".
    torchrun: object
    ranktop: object
    reason: str


class Job(NamedTuple):
    python: str = ""  # Becomes job.py, after the prelude.
    shell: str = ""  # Becomes job.sh.
    ranks: int = 1
    then: str | None = None  # "interrupt" or "terminate", once every rank is ready.
    line: str = ""  # Given to both as it stands, in place of the usual ones.
    last_file: str | None = None  # Written by something that outlives the job.
    differences: tuple[Difference, ...] = ()


JOBS = {
    # Output
    "both streams, in order": Job(
        "for n in range(500): print('>', n, file=(sys.stdout, sys.stderr)[n % 2])"
    ),
    "reopens /dev/stderr": Job(shell='for n in $(seq 400); do echo "> $n" >/dev/stderr; done'),
    "tee /dev/stderr": Job(shell="seq -f '> %g' 200 | tee /dev/stderr | wc -l >count"),
    "logs to /dev/stdout": Job(
        """
        import logging
        print("> before")
        logging.basicConfig(filename="/dev/stdout", filemode="w", format="> %(message)s")
        logging.warning("logged")
        print("> after")
        """
    ),
    "tees itself, and tee outlives it": Job(
        shell="exec > >(sleep 0.3; tee out.log) 2>&1; echo '> one'; echo '> two' >&2"
    ),
    "sends its output to a file": Job(
        """
        say("before")
        os.dup2(os.open("own.log", os.O_WRONLY | os.O_CREAT), 1)
        say("after")
        """
    ),
    "floods and leaves at once": Job(
        "sys.stdout.write(''.join(f'> {n:060}\\n' for n in range(60_000))); os._exit(0)"
    ),
    "ends without a newline": Job("sys.stdout.write('> unfinished')"),
    "asks what its output is": Job(
        "import stat; say(sys.stdout.isatty(), sys.stdout.seekable(), stat.S_ISFIFO(os.fstat(2).st_mode))"
    ),
    "writes through asyncio": Job(
        """
        import asyncio
        async def main():
            loop = asyncio.get_running_loop()
            pipe, _ = await loop.connect_write_pipe(asyncio.Protocol, open(1, "wb", 0))
            for n in range(3):
                pipe.write(b"> %d\\n" % n)
                await asyncio.sleep(0.05)
        asyncio.run(main())
        """
    ),
    "a pipeline whose reader leaves": Job(shell="yes '> y' | head -2; echo \"> ${PIPESTATUS[0]}\""),
    "locks with a high descriptor": Job(
        shell="exec 9>nine 200>lock; flock 200; echo '> locked'; echo written >&9"
    ),
    # What it starts with
    "torch's variables": Job(
        """
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK OMP_NUM_THREADS".split()
        say(*map(os.environ.get, names))
        """,
        ranks=2,
    ),
    "torchrun's own variables": Job(
        "say('TORCHELASTIC_RUN_ID' in os.environ)",
        differences=(
            Difference(
                "lines",
                ["> True"],
                ["> False"],
                "With them torch would look for torchrun's store. `--launcher torchrun` has both.",
            ),
        ),
    ),
    "signals, limits and umask": Job(
        """
        import resource
        say(signal.pthread_sigmask(signal.SIG_BLOCK, []), os.umask(0))
        say(*(signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGCHLD)))
        say(signal.getsignal(signal.SIGINT).__name__)
        say(*map(resource.getrlimit, (resource.RLIMIT_NOFILE, resource.RLIMIT_CORE, resource.RLIMIT_STACK)))
        """
    ),
    "its path, threads and input": Job(
        "say(sys.path[1:], sys.argv[1:], threading.active_count(), repr(sys.stdin.read()))"
    ),
    # Children
    "waits for any child": Job(
        """
        for status in (3, 4):
            os.fork() or os._exit(status)
        say(sorted(os.wait()[1] >> 8 for _ in range(2)))
        try:
            os.wait()
        except ChildProcessError:
            say("no other child")
        """
    ),
    "a pool of spawned workers": Job(
        """
        import multiprocessing
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                say(pool.map(abs, [-1, -2, -3]))
        """
    ),
    "a child Python has one thread": Job(
        """
        code = "import os, time; time.sleep(0.3); print('>', len(os.listdir('/proc/self/task')))"
        subprocess.run([sys.executable, "-c", code])
        """
    ),
    "runs itself again": Job(
        """
        say(sys.argv[1:])
        sys.argv[1:] or os.execv(sys.executable, [sys.executable, "job.py", "again"])
        """
    ),
    "a finaliser in a cycle": Job(
        """
        import gc
        class Cycle:
            def __del__(self): say(threading.current_thread() is threading.main_thread())
        gc.collect()
        cycle = Cycle(); cycle.own = cycle; del cycle
        kept = [[] for _ in range(gc.get_threshold()[0] - 40 - gc.get_count()[0])]
        time.sleep(2.5)
        """
    ),
    # Work in the background
    "an upload as its last act": Job(
        "subprocess.Popen('sleep 2.5; echo \"> uploaded\"; echo done >uploaded', shell=True)",
        last_file="uploaded",
    ),
    "a daemon under nohup": Job(
        shell="nohup setsid sh -c 'sleep 2.5; echo done >served' >/dev/null 2>&1 &",
        last_file="served",
    ),
    "a thread and an exit handler finish its work": Job(
        """
        atexit.register(say, "at exit")
        threading.Thread(target=lambda: (time.sleep(1), save("late"), say("thread"))).start()
        """
    ),
    "leaves a helper behind when it fails": Job(
        """
        subprocess.Popen("trap 'echo ended >helper; exit' TERM; touch up; for n in $(seq 60); do sleep .1; done 2>&-; echo finished >helper", shell=True)
        wait_for("up")
        sys.exit(3)
        """,
        last_file="helper",
        differences=(
            Difference(
                "files",
                {"up": "", "helper": "finished\n"},
                {"up": "", "helper": "ended\n"},
                "What a failed attempt leaves could hold its GPUs or join the next rendezvous.",
            ),
        ),
    ),
    # Failures
    "raises": Job("say('before'); save('partial'); raise KeyError('labels')"),
    "has an excepthook of its own": Job(
        "sys.excepthook = lambda kind, *_: say('hooked', kind.__name__); raise KeyError('labels')"
    ),
    "is killed": Job("say('last'); os.kill(os.getpid(), signal.SIGKILL)"),
    "one rank fails and the other saves": Job(
        """
        if RANK == "1":
            wait_for("ready-0")
            sys.exit(5)
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), save("last.pt"), sys.exit()))
        ready()
        time.sleep(600)
        """,
        ranks=2,
    ),
    # Stops
    "saves on KeyboardInterrupt": Job(
        """
        try:
            ready()
            time.sleep(600)
        except KeyboardInterrupt:
            save(f"last-{RANK}.pt")
            say("saved", RANK)
        """,
        ranks=2,
        then="interrupt",
    ),
    "saves in a finally": Job(
        """
        try:
            ready()
            time.sleep(600)
        finally:
            save("last.pt")
        """,
        then="interrupt",
    ),
    "saves on SIGTERM, for 12 s": Job(
        """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(12), save("last.pt"), sys.exit()))
        ready()
        time.sleep(600)
        """,
        then="terminate",
    ),
    "saves only on SIGTERM, and is interrupted": Job(
        """
        signal.signal(signal.SIGTERM, lambda *_: (save("last.pt"), os._exit(0)))
        try:
            ready()
            time.sleep(600)
        except KeyboardInterrupt:
            pass
        """,
        then="interrupt",
        differences=(
            Difference(
                "files",
                {"ready-0": "saved"},
                {"ready-0": "saved", "last.pt": "saved"},
                "A rank that handles SIGTERM gets it at Ctrl-C too, and so saves.",
            ),
        ),
    ),
    "a shell script with a trap": Job(
        shell="trap 'echo \"> trapped\"; touch cleaned; exit 1' TERM; touch ready-0; sleep 600 & wait",
        then="terminate",
    ),
    "is stopped in the middle of a checkpoint": Job(
        """
        with open("last.pt", "w", 1) as file:
            file.write("first half\\n")
            ready()
            time.sleep(5)
            file.write("second half\\n")
        time.sleep(600)
        """,
        then="terminate",
        differences=(
            Difference(
                "files",
                {"ready-0": "saved", "last.pt": "first half\n"},
                {"ready-0": "saved", "last.pt": "first half\nsecond half\n"},
                "The signal waits for a checkpoint that is being written.",
            ),
        ),
    ),
    # Pasted lines
    "arguments that a shell or a launcher could take": Job(
        "say(RANK, sys.argv[1:])",
        line="torchrun --standalone --nproc-per-node 2 job.py 'a b' '$HOME' '' --nnodes 3 -- x",
    ),
    "a module, and -- after it": Job(
        "say(sys.argv[1:])", line="torchrun --standalone -m job -- --lr 1"
    ),
    "a variable before the launcher": Job(
        "say(os.environ['SEED'])", line="env SEED=7 torchrun --standalone job.py"
    ),
    "the launcher's own restart": Job(
        """
        say(count := os.environ["TORCHELASTIC_RESTART_COUNT"])
        sys.exit(count == "0")
        """,
        line="torchrun --standalone --max-restarts 1 job.py",
    ),
    "a script with torchrun inside": Job(
        "say(RANK); open('ran', 'a').write('x')",
        shell="echo '> once'\ntorchrun --standalone --nproc_per_node=2 job.py",
        line="bash job.sh",
    ),
}
