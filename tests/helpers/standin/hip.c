// A stand-in for AMD's library. It lists two cards and moves memory, but runs no kernel.
// The cards have no UUID of their own, as consumer cards do not, so both report the same.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ARCH_NAME_OFFSET = 396, PROPERTIES_BYTES = 792 };  // In hipDeviceProp_tR0000.

int hipGetDeviceCount(int *count) { *count = 2; return 0; }
int hipDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int hipDeviceGetAttribute(int *value, int attribute, int device) { *value = 1; return 0; }
int hipDeviceGetName(char *name, int room, int device) { snprintf(name, room, "AMD Radeon RX 7900 XTX"); return 0; }
int hipDeviceGetUuid(char *uuid, int device) { memset(uuid, 0, 16); memcpy(uuid, "XX", 2); return 0; }
int hipDeviceGetPCIBusId(char *address, int room, int device) {
  snprintf(address, room, "0000:%02X:00.0", device ? 0xC3 : 3);
  return 0;
}
int hipGetDeviceProperties(char *properties, int device) {
  memset(properties, 0, PROPERTIES_BYTES);
  strcpy(properties + ARCH_NAME_OFFSET, "gfx1100:xnack-");
  return 0;
}

#define MAKES(name) int name(void **made) { *made = malloc(1); return 0; }
MAKES(hipDevicePrimaryCtxRetain) MAKES(hipStreamCreateWithFlags) MAKES(hipEventCreateWithFlags) MAKES(hipMemPoolCreate)
int hipLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }

// Each change of the cards' memory is printed, for a test to count.
int hipMalloc(void **out, size_t size) { *out = malloc(size); puts("allocated"); return 0; }
int hipFree(void *start) { free(start); puts("freed"); return 0; }
int hipHostMalloc(void **out, size_t size, unsigned flags) {
  if (flags & 4) puts("write-combined");
  *out = malloc(size);
  return 0;
}
int hipHostGetDevicePointer(void **out, void *host, unsigned flags) { *out = host; return 0; }
#define COPIES(name) int name(void *to, const void *from, size_t size) { memmove(to, from, size); return 0; }
COPIES(hipMemcpyAsync) COPIES(hipMemcpyHtoDAsync)
