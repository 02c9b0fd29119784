// As much of libibverbs as NCCL needs to choose a network. It reads sysfs, and moves no data.
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SYSFS "/sys/class/infiniband"
struct device { void *ops[2]; int node_type, transport; char name[64], file[64], paths[512]; };
struct context { struct device *device; char rest[1024]; int descriptor; };
enum { PORTS_AT = 227, WIDTH_AT = 43, SPEED_AT = 44, LINK_AT = 46 };  // In the attributes.

struct device **ibv_get_device_list(int *count) {
  struct device **list = calloc(17, sizeof *list);
  struct dirent **names;
  *count = 0;
  for (int all = scandir(SYSFS, &names, NULL, alphasort), n = 2; n < all; n++) {
    struct device *device = calloc(1, sizeof *device);
    strcpy(device->name, names[n]->d_name);
    sprintf(device->file, "uverbs%d", n - 2);
    sprintf(device->paths, "/dev/infiniband/%s", device->file);
    if (!access(device->paths, F_OK)) list[(*count)++] = device;
  }
  return list;
}

struct context *ibv_open_device(struct device *device) {
  struct context *context = calloc(1, sizeof *context);
  context->device = device;
  return (context->descriptor = open(device->paths, O_RDWR)) < 0 ? NULL : context;
}

static char first_letter(struct context *context, const char *file) {
  char path[200], letter = 0;
  sprintf(path, SYSFS "/%s/ports/1/%s", context->device->name, file);
  int descriptor = open(path, O_RDONLY);
  read(descriptor, &letter, 1);
  close(descriptor);
  return letter;
}

int ibv_query_port(struct context *context, int port, char *attributes) {
  char link = first_letter(context, "link_layer");
  attributes[0] = first_letter(context, "state") - '0';
  attributes[WIDTH_AT] = attributes[SPEED_AT] = 2;
  attributes[LINK_AT] = link == 'I' ? 1 : link == 'E' ? 2 : 0;
  return 0;
}

int ibv_query_device(struct context *context, char *attributes) { return !(attributes[PORTS_AT] = 1); }
int ibv_close_device(struct context *context) { return close(context->descriptor); }
void *ibv_alloc_pd() { return calloc(1, 64); }
int ibv_get_async_event() { for (;;) pause(); }

#define UNUSED(name) int ibv_##name() { return 0; }
UNUSED(free_device_list) UNUSED(get_device_name) UNUSED(ack_async_event) UNUSED(query_gid)
UNUSED(query_qp) UNUSED(dealloc_pd) UNUSED(reg_mr) UNUSED(dereg_mr)
UNUSED(create_cq) UNUSED(destroy_cq) UNUSED(create_qp) UNUSED(modify_qp) UNUSED(destroy_qp)
UNUSED(fork_init) UNUSED(event_type_str)
