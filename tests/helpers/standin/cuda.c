// A stand-in for NVIDIA's driver, which IREE's CUDA driver loads as libcuda.so. See __init__.py.
// Every call finishes before it returns. Kernels are known by name and computed on the host.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define ERRORS(X) X(SUCCESS, 0) X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) \
  X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) X(INVALID_CONTEXT, 201) X(INVALID_PTX, 218)        \
  X(UNSUPPORTED_PTX_VERSION, 222) X(INVALID_HANDLE, 400) X(ILLEGAL_ADDRESS, 700)              \
  X(NOT_SUPPORTED, 801) X(DEVICE_UNAVAILABLE, 46) X(UNKNOWN, 999)
#define AS_ENUM(name, code) name = code,
#define AS_TEXT(name, code) case code: *text = code ? "CUDA_ERROR_" #name : "CUDA_SUCCESS"; return SUCCESS;
enum { ERRORS(AS_ENUM) MOST_GPUS = 64, CONTEXT_BYTES = 8 << 20 };
#define NEED(condition, error) do { if (!(condition)) return error; } while (0)
#define NEED_DEVICE(device) NEED(device >= 0 && device < count, INVALID_DEVICE)

typedef struct { int index, fault, is_open; size_t used; } Gpu;  // Also its primary context.
typedef struct { Gpu *gpu; int kernel, size; char name[128]; } Handle;  // A stream, event, pool, module or function.
typedef struct Block { struct Block *next; Gpu *gpu; char *start; size_t size; } Block;  // No gpu: all can reach it.

static Gpu gpus[MOST_GPUS];
static int count;
static pid_t started_in;
static Block *blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread Gpu *current;

static long setting(const char *name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }

// What all processes share lies in the folder CUDA_MOCK_STATE. The file GPU.FAULT switches a fault
// on, and the size of the file GPU.PID is the memory that the process holds on that GPU.

static int suffers(int index, const char *fault) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%d.%s", getenv("CUDA_MOCK_STATE") ?: "/nonexistent", index, fault);
  return !access(path, F_OK);
}

static size_t held_by_others(Gpu *gpu) {
  DIR *folder = getenv("CUDA_MOCK_STATE") ? opendir(getenv("CUDA_MOCK_STATE")) : NULL;
  size_t total = 0;
  for (struct dirent *entry; folder && (entry = readdir(folder));) {
    int index, pid;
    struct stat file;
    if (sscanf(entry->d_name, "%d.%d", &index, &pid) == 2 && index == gpu->index && pid != getpid() &&
        (!kill(pid, 0) || errno == EPERM) && !fstatat(dirfd(folder), entry->d_name, &file, 0))
      total += file.st_size;
  }
  if (folder) closedir(folder);
  return total;
}

static void publish_use(Gpu *gpu) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%d.%d", getenv("CUDA_MOCK_STATE") ?: "/nonexistent", gpu->index, getpid());
  FILE *file = fopen(path, "a");
  if (file) ftruncate(fileno(file), gpu->used), fclose(file);
}

static int has_room(Gpu *gpu, size_t size) {
  return held_by_others(gpu) + gpu->used + size <= (size_t)setting("CUDA_MOCK_FREE_MIB", 80 << 10) << 20;
}

static int note(const char *subject, const char *fate, int status) {
  FILE *log = getenv("CUDA_MOCK_LOG") ? fopen(getenv("CUDA_MOCK_LOG"), "a") : NULL;
  if (log) fprintf(log, "%d %s %s\n", current ? current->index : -1, subject, fate), fclose(log);
  return status;
}

static int make(Handle **made, Gpu *gpu) {
  NEED(gpu, INVALID_CONTEXT);
  (*made = calloc(1, sizeof **made))->gpu = gpu;
  if (suffers(gpu->index, "lost")) gpu->fault = UNKNOWN;
  return gpu->fault;
}

// Devices and contexts. A mask lists indices or whole UUIDs, and ends at the first that is unknown.
// A GPU that has fallen off the bus fails the processes that have it open, and no other finds it.

int cuInit(unsigned flags) {
  if (!started_in) {
    char name[64];  // From release 570 on, the driver names a thread, and fails if it may not.
    snprintf(name, sizeof name, "/proc/self/task/%d/comm", gettid());
    FILE *comm = fopen(name, "w");
    if (!comm) return 304;
    fclose(comm);
    if (suffers(0, "booted")) {  // Its first use loads a kernel module, through a setuid program.
      NEED(!prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0), UNKNOWN);
      char path[4096];
      snprintf(path, sizeof path, "%s/0.booted", getenv("CUDA_MOCK_STATE"));
      unlink(path);
    }
    long total = setting("CUDA_MOCK_GPUS", 1);
    char *mask = getenv("CUDA_VISIBLE_DEVICES"), *rest = strdupa(mask ? mask : ""), *word;
    for (unsigned place = 0; place < total && place < MOST_GPUS; place++) {
      unsigned index = place;
      if (mask && !((word = strsep(&rest, ",")) && (sscanf(word, "GPU-%2x", &index) > 0 || sscanf(word, "%u", &index) > 0))) break;
      if (index >= total) break;
      if (!suffers(index, "lost")) gpus[count++].index = index;
    }
    started_in = getpid();
  }
  NEED(started_in == getpid(), NOT_INITIALIZED);  // The driver does not survive a fork.
  return count ? SUCCESS : NO_DEVICE;
}
int cuDriverGetVersion(int *version) { *version = setting("CUDA_MOCK_VERSION", 12080); return SUCCESS; }
int cuGetErrorName(int code, const char **text) { switch (code) { ERRORS(AS_TEXT) } return INVALID_VALUE; }
int cuGetErrorString(int code, const char **text) { *text = "from the stand-in driver"; return SUCCESS; }
int cuDeviceGetCount(int *out) { *out = count; return started_in ? SUCCESS : NOT_INITIALIZED; }
int cuDeviceGet(int *out, int device) { NEED_DEVICE(device); *out = device; return SUCCESS; }
int cuDeviceGetName(char *name, int room, int device) { snprintf(name, room, "NVIDIA H100 80GB HBM3"); return SUCCESS; }
int cuDeviceGetUuid(char *uuid, int device) {
  NEED_DEVICE(device);
  memset(uuid, 0xaa, 16);
  uuid[0] = gpus[device].index;
  return SUCCESS;
}
int cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
  static const int h100[128] = {
      [1] = 1024, 1024, 1024, 64, INT32_MAX, 65535, 65535, 49152,           // Limits of a launch.
      [10] = 32, [12] = 65536, [13] = 1980000, [16] = 132, [38] = 50 << 20,  // Warp, registers, kHz, SMs, L2.
      [39] = 2048, [81] = 233472, [82] = 65536, [97] = 232448, [106] = 32,   // Limits of an SM.
      [19] = 1, [41] = 1, [83] = 1, [89] = 1, [113] = 1, [115] = 1,          // Mapped, managed and pooled memory.
      [75] = 9, [76] = 0};                                                   // Compute capability.
  NEED_DEVICE(device);
  *value = attribute < 128 ? h100[attribute] : 0;
  return SUCCESS;
}
int cuDevicePrimaryCtxRetain(Gpu **out, int device) {
  NEED_DEVICE(device);
  Gpu *gpu = *out = &gpus[device];
  if (!gpu->is_open) {
    NEED(!suffers(gpu->index, "exclusive") || !held_by_others(gpu), DEVICE_UNAVAILABLE);
    NEED(has_room(gpu, CONTEXT_BYTES), OUT_OF_MEMORY);
    gpu->is_open = 1, gpu->used = CONTEXT_BYTES;
    publish_use(gpu);
  }
  return cuInit(0);
}
int cuCtxSetCurrent(Gpu *gpu) { current = gpu; return SUCCESS; }
int cuCtxGetCurrent(Gpu **out) { *out = current; return SUCCESS; }

// Streams, events and modules belong to the context that was current when they were made.

int cuStreamCreate(Handle **stream, unsigned flags) { return make(stream, current); }
int cuEventCreate(Handle **event, unsigned flags) { return make(event, current); }
int cuEventRecord(Handle *event, Handle *stream) {
  NEED(event->gpu == (stream ? stream->gpu : current), INVALID_HANDLE);
  return event->gpu->fault;
}
int cuEventSynchronize(Handle *event) { return event->gpu->fault; }
int cuEventQuery(Handle *event) { return event->gpu->fault; }
int cuStreamSynchronize(Handle *stream) { return stream ? stream->gpu->fault : SUCCESS; }
int cuLaunchHostFunc(Handle *stream, void (*function)(void *), void *data) { function(data); return SUCCESS; }

int cuModuleLoadDataEx(Handle **module, const char *ptx, unsigned options, void *keys, void *values) {
  const char *version = strstr(ptx, ".version "), *target = strstr(ptx, ".target sm_");
  int major, minor, cuda = setting("CUDA_MOCK_VERSION", 12080);
  NEED(version && target && sscanf(version + 9, "%d.%d", &major, &minor) == 2, INVALID_PTX);
  // CUDA 11.8 reads PTX 7.8 and 12.4 reads 8.4. From 12.6 to 12.9, PTX is one behind.
  int newest = 10 * (cuda / 1000 - 4) + cuda % 1000 / 10 - (cuda >= 12060 && cuda < 13000);
  NEED(10 * major + minor <= newest, UNSUPPORTED_PTX_VERSION);
  NEED(atoi(target + 11) <= 90, INVALID_PTX);
  return make(module, current);
}

// Memory

static int allocate(void **out, size_t size, Gpu *owner) {
  NEED(current, INVALID_CONTEXT);
  NEED(size, INVALID_VALUE);
  pthread_mutex_lock(&lock);
  int fits = !owner || has_room(owner, size);
  if ((fits = fits && !posix_memalign(out, 256, size))) {
    Block *block = malloc(sizeof *block);
    *block = (Block){blocks, owner, *out, size};
    blocks = block;
    if (owner) owner->used += size, publish_use(owner);
  }
  pthread_mutex_unlock(&lock);
  return fits ? SUCCESS : OUT_OF_MEMORY;
}
int cuMemFree(void *start) {
  pthread_mutex_lock(&lock);
  Block **link = &blocks;
  while (*link && (*link)->start != start) link = &(*link)->next;
  Block *block = *link;
  if (block) *link = block->next;
  if (block && block->gpu) block->gpu->used -= block->size, publish_use(block->gpu);
  pthread_mutex_unlock(&lock);
  NEED(block, INVALID_VALUE);
  free(start), free(block);
  return SUCCESS;
}
static int is_foreign(char *address) {  // There is no peer access.
  pthread_mutex_lock(&lock);
  Block *block = blocks;
  while (block && (address < block->start || address >= block->start + block->size)) block = block->next;
  int foreign = block && block->gpu && block->gpu != current;
  pthread_mutex_unlock(&lock);
  return foreign;
}
int cuMemAlloc(void **out, size_t size) { return allocate(out, size, current); }
int cuMemAllocManaged(void **out, size_t size, unsigned flags) { return allocate(out, size, NULL); }
int cuMemHostAlloc(void **out, size_t size, unsigned flags) {
  if (flags & 4) note("memory", "write-combined", SUCCESS);  // The host reads such memory slowly.
  return allocate(out, size, NULL);
}
int cuMemHostGetDevicePointer(void **out, void *host, unsigned flags) { *out = host; return SUCCESS; }
int cuMemPoolCreate(Handle **pool, const int *props) { NEED_DEVICE(props[3]); return make(pool, &gpus[props[3]]); }
int cuMemPoolGetAttribute(Handle *pool, int attribute, uint64_t *value) { *value = 0; return SUCCESS; }
int cuMemAllocFromPoolAsync(void **out, size_t size, Handle *pool, Handle *stream) { return allocate(out, size, pool->gpu); }
int cuMemFreeAsync(void *start, Handle *stream) { return cuMemFree(start); }
int cuMemFreeHost(void *start) { return cuMemFree(start); }

// As on hardware, a copy may cross contexts.
#define COPY(name) int name(void *to, const void *from, size_t size, Handle *stream) { memmove(to, from, size); return SUCCESS; }
#define FILL(name, type) int name(type *to, type value, size_t n, Handle *stream) { while (n--) to[n] = value; return SUCCESS; }
COPY(cuMemcpyAsync) COPY(cuMemcpyHtoDAsync)
FILL(cuMemsetD8Async, uint8_t) FILL(cuMemsetD16Async, uint16_t) FILL(cuMemsetD32Async, uint32_t)

// Kernels: the known-good suite's three, and x + x in any function whose name starts with `twice`.

static void twice(int n, float *x, float *out, void *unused) { while (n--) out[n] = x[n] + x[n]; }
static void multiply_add(int n, float *x, float *y, float *out) { while (n--) out[n] = x[n] * y[n] + x[n]; }
static void matmul(int n, float *x, float *y, float *out) {
  memset(out, 0, n * n * sizeof *out);
  for (int i = 0; i < n * n; i++) for (int k = 0; k < n; k++) out[i] += x[i / n * n + k] * y[k * n + i % n];
}
static void row_sums(int n, int32_t *x, int32_t *out, void *unused) {
  memset(out, 0, n * sizeof *out);
  for (int i = 0; i < n * 4; i++) out[i / 4] += x[i];
}
static const struct { const char *name; int buffers; void *code; } kernels[] = {
    {"twice", 2, twice}, {"multiply_add", 3, multiply_add}, {"matmul", 3, matmul}, {"row_sums", 2, row_sums}};

int cuModuleGetFunction(Handle **function, Handle *module, const char *name) {
  const char *dispatch = strstr(name, "_dispatch_0_");  // Such as matmul_dispatch_0_matmul_32x32x32_f32.
  for (int i = 0, size; i < (int)(sizeof kernels / sizeof *kernels); i++) {
    if (strstr(name, kernels[i].name) != name || !dispatch || sscanf(dispatch + 12, "%*[a-z_]%d", &size) < 1) continue;
    int status = make(function, module->gpu);
    (*function)->kernel = i, (*function)->size = size;
    snprintf((*function)->name, sizeof(*function)->name, "%s", name);
    return status;
  }
  fprintf(stderr, "The stand-in driver does not know the kernel %s.\n", name);
  return NOT_SUPPORTED;
}


int cuLaunchKernel(Handle *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, Handle *stream, void **parameters, void **extra) {
  NEED(current, INVALID_CONTEXT);
  NEED(function->gpu == current && (!stream || stream->gpu == current), note(function->name, "refused", INVALID_HANDLE));
  NEED(!current->fault, note(function->name, "refused", current->fault));
  if (suffers(current->index, "hung")) {
    note(function->name, "hung", SUCCESS);
    for (;;) pause();
  }
  if (suffers(current->index, "slow") && !function->kernel) sleep(2);
  void *buffers[3] = {0};
  for (int i = 0; i < kernels[function->kernel].buffers; i++)
    if (is_foreign(buffers[i] = *(void **)parameters[i])) current->fault = ILLEGAL_ADDRESS;
  NEED(!current->fault, note(function->name, "faulted", SUCCESS));  // As on hardware, it shows in every later call.
  void (*code)(int, void *, void *, void *) = kernels[function->kernel].code;
  code(function->size, buffers[0], buffers[1], buffers[2]);
  if (suffers(current->index, "wrong")) *(uint32_t *)buffers[kernels[function->kernel].buffers - 1] ^= 1 << 30;
  return note(function->name, "ran", SUCCESS);
}

// The rest

#define FREES(name) int name(Handle *handle) { free(handle); return SUCCESS; }
#define IDLE(name) int name(void) { return SUCCESS; }
FREES(cuStreamDestroy) FREES(cuEventDestroy) FREES(cuModuleUnload) FREES(cuMemPoolDestroy)
IDLE(cuDevicePrimaryCtxRelease) IDLE(cuStreamWaitEvent) IDLE(cuFuncSetAttribute) IDLE(cuMemPrefetchAsync)
IDLE(cuMemHostRegister) IDLE(cuMemHostUnregister) IDLE(cuMemPoolSetAttribute) IDLE(cuMemPoolTrimTo)

static int unsupported(void) { return NOT_SUPPORTED; }

int cuGetProcAddress(const char *name, void **out, int version, uint64_t flags) {
  Dl_info self;
  dladdr(gpus, &self);
  if (!(*out = dlsym(dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name))) *out = unsupported;
  return SUCCESS;
}
