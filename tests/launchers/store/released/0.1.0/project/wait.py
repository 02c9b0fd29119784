import os
import time

print("attempt", os.environ["RANKTOP_ATTEMPT"])
if os.environ["RANKTOP_ATTEMPT"] == "1":
    time.sleep(600)
