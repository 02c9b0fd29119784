"""Prints numbered lines until the file `finish` exists. It needs no packages."""

import os
import time

number = 0
while not os.path.exists("finish"):
    print(f"line {number}")
    number += 1
    time.sleep(0.02)
print(f"counted {number}")
