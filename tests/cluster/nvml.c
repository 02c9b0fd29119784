/* A stand-in for libnvidia-ml.so.1, for the real pynvml to drive.
 *
 * STAND_IN_GPUS    how many GPUs there are
 * STAND_IN_NODE    goes into the UUIDs
 * STAND_IN_HOLDS   a folder; a file in it that reads "PID INDEX BYTES UTILIZATION" holds a GPU
 * STAND_IN_MIG     if set, utilisation is not supported, as under MIG
 * With -DOLD_DRIVER, the process list is missing.
 */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, NOT_LOADED = 9 };
typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } process;
typedef struct { process list[64]; unsigned count, utilization; bytes used; } load;

static int gpu_count(void) { return atoi(getenv("STAND_IN_GPUS")); }
static int index_of(void *handle) { return (int)(intptr_t)handle - 1; }

static load load_of(void *handle) {
  load found = {0};
  const char *folder = getenv("STAND_IN_HOLDS");
  DIR *holds = folder ? opendir(folder) : NULL;
  for (struct dirent *entry; holds && found.count < 64 && (entry = readdir(holds));) {
    char path[4096];
    int pid, index;
    unsigned utilization;
    bytes used;
    snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
    FILE *file = fopen(path, "r");
    if (!file) continue;
    if (fscanf(file, "%d %d %llu %u", &pid, &index, &used, &utilization) == 4 &&
        index == index_of(handle) && kill(pid, 0) == 0) {
      found.list[found.count++] = (process){pid, used, -1, -1};
      found.used += used;
      if (utilization > found.utilization) found.utilization = utilization;
    }
    fclose(file);
  }
  if (holds) closedir(holds);
  return found;
}

int nvmlInitWithFlags(unsigned flags) { return getenv("STAND_IN_GPUS") ? OK : NOT_LOADED; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = gpu_count(); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
  *handle = (void *)(intptr_t)(index + 1);
  return (int)index < gpu_count() ? OK : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(void *handle, char *text, unsigned size) {
  snprintf(text, size, "GPU-%s-%04d", getenv("STAND_IN_NODE"), index_of(handle));
  return OK;
}

int nvmlDeviceGetName(void *handle, char *text, unsigned size) {
  snprintf(text, size, "stand-in GPU");
  return OK;
}

int nvmlDeviceGetUtilizationRates(void *handle, unsigned *rates) {
  rates[0] = rates[1] = load_of(handle).utilization;
  return getenv("STAND_IN_MIG") ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMemoryInfo(void *handle, bytes *memory) {
  memory[0] = 80ULL << 30;
  memory[2] = load_of(handle).used;
  memory[1] = memory[0] - memory[2];
  return OK;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, char *list) {
  load found = load_of(handle);
  unsigned room = *count;
  *count = found.count;
  if (found.count > room) return INSUFFICIENT_SIZE;
  for (unsigned i = 0; i < found.count; i++) ((process *)list)[i] = found.list[i];
  return OK;
}
#endif
