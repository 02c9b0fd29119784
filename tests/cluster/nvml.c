/* A stand-in for libnvidia-ml.so.1, for the real pynvml to drive.
 *
 * STAND_IN_GPUS       how many GPUs there are
 * STAND_IN_DRIVER     the driver's version
 * STAND_IN_NODE       goes into the UUIDs
 * STAND_IN_HOLDS      a folder; a file in it that reads "PID INDEX BYTES UTILIZATION INSTANCE"
 *                     holds a GPU
 * STAND_IN_MIG        if set, each GPU is split into this many instances
 * STAND_IN_HOST_PIDS  if set, it is added to each pid, as a container is told the host's
 * STAND_IN_STATE      a folder; the files xid-INDEX, ecc-INDEX, clocks-INDEX and lost-INDEX each
 *                     hold a number: the next Xid, the ECC errors, the mask of reasons, and 1
 *                     A call blocks for as long as the folder has block-NAME, named as the call is
 *                     here. The file init-0 holds the error that nvmlInit gives.
 * With -DOLD_DRIVER, all but the basic calls are missing.
 */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
enum { INSUFFICIENT_SIZE = 7, NOT_LOADED = 9, TIMEOUT = 10, GPU_IS_LOST = 15 };
enum { XID_EVENT = 8, MIG_SLOTS = 7, WHOLE = -1 };
typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } process;
typedef struct { process list[64]; unsigned count, utilization; bytes used; } load;
typedef struct { void *device; bytes type, data; unsigned gpu_instance, compute_instance; } event;

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
static void *handle_of(int index, int instance) { return (void *)(intptr_t)(index + 1 + 256 * (instance + 1)); }
static int index_of(void *handle) { return (intptr_t)handle % 256 - 1; }
static int instance_of(void *handle) { return (intptr_t)handle / 256 - 1; }

static bytes state(const char *name, int index, int once) {
  char path[4096];
  bytes value = 0;
  if (!getenv("STAND_IN_STATE")) return 0;
  snprintf(path, sizeof path, "%s/%s-%d", getenv("STAND_IN_STATE"), name, index);
  FILE *file = fopen(path, "r");
  if (!file) return 0;
  if (fscanf(file, "%llu", &value) == 1 && once) unlink(path);
  fclose(file);
  return value;
}

static void block(const char *call) {
  char path[4096];
  if (!getenv("STAND_IN_STATE")) return;
  snprintf(path, sizeof path, "%s/block-%s", getenv("STAND_IN_STATE"), call);
  while (access(path, F_OK) == 0) usleep(20000);
}

static int health(void *handle) { return state("lost", index_of(handle), 0) ? GPU_IS_LOST : OK; }

static load load_of(void *handle) {
  load found = {0};
  const char *folder = getenv("STAND_IN_HOLDS");
  DIR *holds = folder ? opendir(folder) : NULL;
  for (struct dirent *entry; holds && found.count < 64 && (entry = readdir(holds));) {
    char path[4096];
    int pid, index, instance;
    unsigned utilization;
    bytes used;
    snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
    FILE *file = fopen(path, "r");
    if (!file) continue;
    if (fscanf(file, "%d %d %llu %u %d", &pid, &index, &used, &utilization, &instance) == 5) {
      if (kill(pid, 0) != 0) {
        unlink(path);
      } else if (index == index_of(handle) &&
                 (instance_of(handle) == WHOLE || instance_of(handle) == instance)) {
        found.list[found.count++] = (process){pid + setting("STAND_IN_HOST_PIDS"), used, -1, -1};
        found.used += used;
        if (utilization > found.utilization) found.utilization = utilization;
      }
    }
    fclose(file);
  }
  if (holds) closedir(holds);
  return found;
}

int nvmlInitWithFlags(unsigned flags) {
  block(__func__);
  return getenv("STAND_IN_GPUS") ? state("init", 0, 0) : NOT_LOADED;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  block(__func__);
  snprintf(text, size, "%s", getenv("STAND_IN_DRIVER") ? getenv("STAND_IN_DRIVER") : "580.65.06");
  return OK;
}
int nvmlDeviceGetCount_v2(unsigned *count) {
  block(__func__);
  *count = setting("STAND_IN_GPUS");
  return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
  block(__func__);
  *handle = handle_of(index, WHOLE);
  return (int)index < setting("STAND_IN_GPUS") ? health(*handle) : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(void *handle, char *text, unsigned size) {
  block(__func__);
  const char *node = getenv("STAND_IN_NODE");
  if (instance_of(handle) == WHOLE) snprintf(text, size, "GPU-%s-%04d", node, index_of(handle));
  else snprintf(text, size, "MIG-%s-%04d-%d", node, index_of(handle), instance_of(handle));
  return health(handle);
}

int nvmlDeviceGetName(void *handle, char *text, unsigned size) {
  block(__func__);
  snprintf(text, size, "stand-in GPU");
  return health(handle);
}

int nvmlDeviceGetUtilizationRates(void *handle, unsigned *rates) {
  block(__func__);
  rates[0] = rates[1] = load_of(handle).utilization;
  return setting("STAND_IN_MIG") ? NOT_SUPPORTED : health(handle);
}

int nvmlDeviceGetMemoryInfo(void *handle, bytes *memory) {
  block(__func__);
  memory[0] = (80ULL << 30) / (instance_of(handle) == WHOLE ? 1 : setting("STAND_IN_MIG"));
  memory[2] = load_of(handle).used;
  memory[1] = memory[0] - memory[2];
  return health(handle);
}

#ifndef OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, char *list) {
  block(__func__);
  if (setting("STAND_IN_MIG") && instance_of(handle) == WHOLE) return NO_PERMISSION;
  load found = load_of(handle);
  unsigned room = *count;
  *count = found.count;
  if (found.count > room) return INSUFFICIENT_SIZE;
  for (unsigned i = 0; i < found.count; i++) ((process *)list)[i] = found.list[i];
  return health(handle);
}

int nvmlDeviceGetPowerUsage(void *handle, unsigned *milliwatts) {
  block(__func__);
  *milliwatts = 70500;
  return health(handle);
}

/* This and the next have the names that older drivers know. */
int nvmlDeviceGetTemperature(void *handle, unsigned sensor, unsigned *degrees) {
  block(__func__);
  *degrees = state("clocks", index_of(handle), 0) & 0x60 ? 91 : 45;
  return health(handle);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void *handle, bytes *reasons) {
  block(__func__);
  *reasons = state("clocks", index_of(handle), 0);
  return health(handle);
}

int nvmlDeviceGetTotalEccErrors(void *handle, unsigned type, unsigned counter, bytes *count) {
  block(__func__);
  *count = type == 1 && counter == 0 ? state("ecc", index_of(handle), 0) : 7;
  return health(handle);
}

int nvmlDeviceGetMigMode(void *handle, unsigned *present, unsigned *pending) {
  block(__func__);
  *present = *pending = 1;
  return setting("STAND_IN_MIG") ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) {
  block(__func__);
  *count = MIG_SLOTS;
  return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned slot, void **instance) {
  block(__func__);
  *instance = handle_of(index_of(handle), slot);
  return (int)slot < setting("STAND_IN_MIG") ? OK : NOT_FOUND;
}

static bytes registered;

int nvmlEventSetCreate(void **set) {
  block(__func__);
  *set = &registered;
  return OK;
}

int nvmlDeviceRegisterEvents(void *handle, bytes types, void *set) {
  block(__func__);
  if (types & XID_EVENT) *(bytes *)set |= 1ULL << index_of(handle);
  return OK;
}

int nvmlEventSetWait_v2(void *set, event *found, unsigned milliseconds) {
  block(__func__);
  unsigned step = getenv("STAND_IN_STATE") ? 20 : milliseconds + 1;
  for (unsigned waited = 0; waited <= milliseconds; waited += step) {
    for (int index = 0; index < setting("STAND_IN_GPUS"); index++) {
      bytes code = *(bytes *)set >> index & 1 ? state("xid", index, 1) : 0;
      *found = (event){handle_of(index, WHOLE), XID_EVENT, code, -1, -1};
      if (code) return OK;
    }
    usleep(step * 1000);
  }
  return TIMEOUT;
}
#endif
