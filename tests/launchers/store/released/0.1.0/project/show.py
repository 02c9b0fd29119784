import os

print(*(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "DATASET")))
