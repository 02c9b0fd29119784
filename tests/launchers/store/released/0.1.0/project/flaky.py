import os
import sys

print("attempt", os.environ["RANKTOP_ATTEMPT"], *sys.argv[1:])
if os.environ["RANKTOP_ATTEMPT"] == "1":
    raise ConnectionResetError(104, "Connection reset by peer")
