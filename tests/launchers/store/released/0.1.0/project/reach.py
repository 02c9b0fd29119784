import os
import sys

name = os.environ["GLOO_SOCKET_IFNAME"]
print("using", name)
if name == "eth7":
    raise RuntimeError(f"ifa != nullptr. Unable to find address for: {name}")
print("done", *sys.argv[1:])
