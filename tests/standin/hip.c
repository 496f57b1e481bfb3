// A stand-in for AMD's library, as far as listing devices goes. See __init__.py.
// Its two cards have no UUID of their own, as consumer cards do not, so both report the same.
#include <stdio.h>
#include <string.h>

enum { ARCH_NAME_OFFSET = 396, PROPERTIES_BYTES = 792 };  // In hipDeviceProp_tR0000.

int hipInit(unsigned flags) { return 0; }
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
const char *hipGetErrorName(int code) { return "hipErrorNotSupported"; }
const char *hipGetErrorString(int code) { return "from the stand-in library"; }
