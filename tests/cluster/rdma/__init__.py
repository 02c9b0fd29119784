"""Stand-ins for a node's RDMA adapters, under the part of the real NCCL that chooses a network."""

import re
import subprocess
from functools import cache
from pathlib import Path

from tests.cluster.cuda import nccl_library
from tests.cluster.needs import program

_ENTER = """
cd {folder}
for name in null urandom; do mount --bind /dev/$name dev/$name; done
mount --bind /dev/shm dev/shm
mount --rbind dev /dev
mount --bind class /sys/class
cd "$OLDPWD"
export LD_LIBRARY_PATH={folder}/lib
exec "$@"
"""
# ncclCommInitRank needs a GPU, and this step of it does not. Of the communicator it follows only
# the pointer to the name that NCCL_NET gives, so every field gets that.
_CHOOSE = """
import ctypes, os
def choose():
    ctypes.CDLL({library!r}).ncclGetUniqueId(ctypes.create_string_buffer(128))
    base = next(line for line in open("/proc/self/maps") if "/libnccl.so" in line).split("-")[0]
    name = os.environb.get(b"NCCL_NET")
    communicator = (ctypes.c_char_p * 500_000)()
    (ctypes.c_size_t * 500_000).from_buffer(communicator)[:] = [
        ctypes.cast(name, ctypes.c_void_p).value or 0
    ] * 500_000
    net_init = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(int(base, 16) + {offset})
    assert net_init(communicator) == 0
"""


@cache
def chooser():
    """The source of a module whose `choose()` has the real NCCL choose its network."""
    symbols = subprocess.check_output([program("nm", "binutils"), nccl_library()], text=True)
    offset = re.search(r"(\w+) t _Z11ncclNetInitP8ncclComm\n", symbols)[1]
    return _CHOOSE.format(library=str(nccl_library()), offset=int(offset, 16))


def node(folder, ports, has_devices=True, verbs="stand-in"):
    """The words that run a command on a node with these adapters, as in a container.

    `ports` has each adapter's state and link layer. `verbs` may also be "broken" or "real".
    """
    files = {"dev/null": "", "dev/urandom": "", "dev/shm/.keep": "", "class/.keep": ""}
    files["lib/map"] = "IBVERBS_1.1 { ibv_*; };"
    files["enter.sh"] = _ENTER.format(folder=folder)
    for number, (name, (state, link)) in enumerate(ports.items()):
        adapter = f"class/infiniband/{name}"
        files |= {f"{adapter}/ports/1/state": state, f"{adapter}/ports/1/link_layer": link}
        files |= {f"{adapter}/device/.keep": ""}
        files |= {f"dev/infiniband/uverbs{number}": ""} if has_devices else {}
    files |= {"lib/libibverbs.so.1": "no library"} if verbs == "broken" else {}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    if verbs == "stand-in":
        build = [program("gcc", "gcc"), "-w", "-shared", "-fPIC", "-Wl,--version-script=map"]
        source = Path(__file__).with_name("verbs.c")
        subprocess.run([*build, "-o", "libibverbs.so.1", source], cwd=folder / "lib", check=True)
    return ["unshare", "-m", "sh", "-e", str(folder / "enter.sh")]
