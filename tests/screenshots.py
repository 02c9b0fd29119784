"""Makes screenshots/ from real runs on the test hosts: `make screenshots`.

`python -m tests.screenshots picker retry` remakes only the pictures that it names.
It needs rsvg-convert and the Fira Code font (Debian: librsvg2-bin, fonts-firacode).
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from ranktop.launchers._store.folder import RunFolder
from ranktop.tui._app import RanktopApp
from ranktop.tui._picker.app import PickerApp
from ranktop.tui._picker.choices import Form
from ranktop.tui._picker.last_choices import Choices
from tests.cluster.hosts import CHECKOUT, running_cluster
from tests.cluster.user import User
from tests.tui.driver import sees

REAL = "real gloo ranks on two SSH hosts"
STAND_INS = f"{REAL}; the GPUs are stand-ins"
WIDE, SMALL = (124, 32), (80, 24)


def shoot(user, name, caption, size, *keys):
    async def pose(pilot):
        await pilot.pause(0.5)
        await pilot.press(*keys)

    if is_wanted(name):
        photograph(latest_app(user), name, caption, size, pose)


def latest_app(user):
    return RanktopApp(RunFolder(max((user.home / "runs").iterdir(), key=number_of)))


def number_of(run):
    return int(run.name.rpartition("-")[2])


def photograph(app, name, caption, size, pose):
    async def capture():
        async with app.run_test(size=size) as pilot:
            await pose(pilot)
            await pilot.pause(0.5)
            picture = app.export_screenshot(title=caption)
        return picture.replace("<svg ", '<svg xml:space="preserve" ', 1).replace(
            "font-variant-east-asian: full-width", "font-variant-ligatures: none"
        )

    target = CHECKOUT / "screenshots" / f"{name}.png"
    subprocess.run(
        ["rsvg-convert", "-o", target], input=asyncio.run(capture()).encode(), check=True
    )


def is_wanted(*names):
    return not sys.argv[1:] or bool({*names} & {*sys.argv[1:]})


def wrong_interface(user):
    user("run -H n1,n2 -n 2 --no-check -e GLOO_SOCKET_IFNAME=eth7 train.py")
    shoot(user, "wrong-interface", REAL, SMALL)
    shoot(user, "retry", REAL, SMALL, "r")


def stall(user):
    user.start("-H g[1-2] train.py --gpu own --pace 0.3 --fault sleep --at 75")
    user.await_log(0, "step 65 ")
    shoot(user, "healthy", STAND_INS, WIDE)
    user.await_status(lambda status: status.findings)
    shoot(user, "stall", STAND_INS, WIDE)
    shoot(user, "stall-stack", STAND_INS, SMALL, "f")
    user("stop")


def debugger(user):
    async def pose(pilot):
        await sees(pilot, "pdb prompt")
        await pilot.press("b")
        await sees(pilot, "(Pdb)")
        for line in ("list", "p rank, step, loss", "p batch.std(), batch.isnan().any()"):
            await pilot.press(*line, "enter")
        await sees(pilot, "tensor(False)")

    script = (user.project / "train.py").read_text()
    pause = "    if rank == 1 and step == 20:\n        breakpoint()\n    optimizer.zero_grad()"
    user.write("finetune.py", script.replace("    optimizer.zero_grad()", pause))
    user.start("-H n1,n2 -n 1 finetune.py")
    user.await_status(lambda status: status.states[0] == "waiting" and status.findings)
    photograph(latest_app(user), "debugger", REAL, (100, 26), pose)
    user("stop")


def duplicate_device(user):
    user.start("-H g[1-2] train.py --gpu first")
    user.await_status(lambda status: status.findings)
    time.sleep(5)
    shoot(user, "duplicate-device", STAND_INS, SMALL)
    user("stop")


def heat_map(user):
    user.start("-H n1,n2,g1,g2 -n 4 train.py --pace 0.3 --fault sleep --at 10")
    user.await_status(lambda status: any(f["kind"] == "rank-stalled" for f in status.findings))
    shoot(user, "heat-map", "16 real gloo ranks on four SSH hosts", (80, 12), "h")
    user("stop")


def profile(user):
    async def pose(pilot):
        await pilot.pause(0.5)
        await pilot.press("s")
        await sees(pilot, "Evidence")

    shutil.copy(CHECKOUT / "tui/_demo/demo.py", user.project)
    user.start("-H n1,n2 -n 2 demo.py slow-input")
    user.await_log(2, "epoch  1")
    photograph(latest_app(user), "profile", REAL, (100, 26), pose)
    user("stop")


def exception(user):
    user("run -H n1,n2 -n 2 --launcher torchrun train.py --fault raise --at 40")
    shoot(user, "exception", REAL, WIDE)


def picker(user):
    """The picker logs in by itself, so it has to run where the user sits."""
    user.start("-H g1 --gpus 0 train.py --gpu own --pace 0.3")
    user.await_log(0, "step ")
    settings = user.write("ranktop.toml", '[clusters.lab]\nhosts = "g[1-2]"')
    user("trust")
    code = "from tests.screenshots import pose_picker; pose_picker()"
    env = {**user.env, "PYTHONPATH": str(CHECKOUT), "SLURM_CONF": os.devnull}
    subprocess.run(user.command(sys.executable, "-c", code), cwd=user.project, env=env, check=True)
    settings.unlink()
    user("stop")


def pose_picker():
    async def pose(pilot):
        await sees(pilot, "3 GPUs free", absent=["logging in"])
        await pilot.press("3", "enter")

    form = Form(command="train.py --lr 3e-4", variables="WANDB_MODE=offline")
    caption = "real SSH hosts; the GPUs are stand-ins"
    photograph(PickerApp(Choices(form)), "picker", caption, (108, 26), pose)


SCENES = {
    wrong_interface: ("wrong-interface", "retry"),
    stall: ("healthy", "stall", "stall-stack"),
    debugger: ("debugger",),
    duplicate_device: ("duplicate-device",),
    heat_map: ("heat-map",),
    exception: ("exception",),
    profile: ("profile",),
    picker: ("picker",),
}


def main():
    known = [name for names in SCENES.values() for name in names]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"there is no picture {min(unknown)}. There are: {', '.join(known)}")
    with (
        tempfile.TemporaryDirectory() as folder,
        running_cluster(Path(folder)) as cluster,
        closing(User(Path(folder), cluster)) as user,
    ):
        for scene, names in SCENES.items():
            if is_wanted(*names):
                scene(user)


if __name__ == "__main__":
    main()
