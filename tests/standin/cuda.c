/* Stand-in for libcuda.so.1: one "GPU" whose memory is host memory.
 *
 * Only the calls PyNvVideoCodec 3.0.0 links against exist. Copies finish at once, so streams and
 * events are empty handles, and no kernel can run. It is strict where that is cheap: memory calls
 * need a current context, copies are bounds-checked, new and freed memory is filled with a pattern.
 */
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ffnvcodec/dynlink_cuda.h>

#include "standin.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* ---- Call counters and trace, shared with nvcuvid.c; tests read them through ctypes. ---- */

static struct { const char *name; long calls; } counters[128];

void standin_note(const char *name, const char *format, ...) {
    if (standin_is_idle()) return;
    pthread_mutex_lock(&lock);
    int i = 0;
    while (counters[i].name && strcmp(counters[i].name, name)) i++;
    if (!counters[i].name) counters[i].name = strdup(name); /* its library may be unloaded */
    counters[i].calls++;
    if (standin_setting("STANDIN_TRACE", 0)) {
        va_list args;
        va_start(args, format);
        fprintf(stderr, "[standin] %s ", name);
        vfprintf(stderr, format, args);
        fputc('\n', stderr);
        va_end(args);
    }
    pthread_mutex_unlock(&lock);
}

long standin_count(const char *name) {
    for (int i = 0; counters[i].name; i++)
        if (!strcmp(counters[i].name, name)) return counters[i].calls;
    return 0;
}

int standin_setting(const char *name, int fallback) {
    const char *value = getenv(name);
    return value ? atoi(value) : fallback;
}

int standin_is_idle(void) {
    static int is_idle = -1;
    return is_idle < 0 ? (is_idle = standin_setting("STANDIN_IDLE", 0)) : is_idle;
}

/* ---- Device and contexts ---- */

static char primary_context;
static __thread CUcontext stack[64];
static __thread int depth;

int standin_has_context(void) { return depth > 0; }

int cuInit(unsigned flags) { return OK; }
int cuDeviceGetCount(int *count) { *count = standin_setting("STANDIN_GPUS", 1); return OK; }
int cuDeviceGet(CUdevice *device, int ordinal) { *device = 0; return ordinal ? INVALID_DEVICE : OK; }
int cuCtxGetDevice(CUdevice *device) { *device = 0; return depth ? OK : INVALID_CONTEXT; }
int cuCtxGetCurrent(CUcontext *context) { *context = depth ? stack[depth - 1] : NULL; return OK; }
int cuDevicePrimaryCtxRelease_v2(CUdevice device) { NOTE("%d", device); return OK; }

int cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NOTE("%d", device);
    *context = (CUcontext)&primary_context;
    return OK;
}

int cuCtxPushCurrent_v2(CUcontext context) {
    if (!context || depth == 64) return INVALID_CONTEXT;
    stack[depth++] = context;
    return OK;
}

int cuCtxPopCurrent_v2(CUcontext *context) {
    if (!depth) return INVALID_CONTEXT;
    depth--;
    if (context) *context = stack[depth];
    return OK;
}

int cuCtxSetCurrent(CUcontext context) {
    if (depth) depth--;
    return context ? cuCtxPushCurrent_v2(context) : OK;
}

int cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    NOTE("%d", device);
    return cuCtxPushCurrent_v2(*context = malloc(1));
}

int cuCtxDestroy_v2(CUcontext context) {
    if (depth && stack[depth - 1] == context) depth--;
    free(context);
    return OK;
}

int cuGetErrorName(int error, const char **text) {
    static __thread char name[32];
    snprintf(name, sizeof name, "STANDIN_CUDA_ERROR_%d", error);
    *text = name;
    return OK;
}

int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }

/* ---- Streams and events. A stream handle points at the context that owns it. ---- */

int cuStreamCreate(CUstream *stream, unsigned flags) {
    if (!depth) return INVALID_CONTEXT;
    *stream = malloc(sizeof(CUcontext));
    NOTE("%p flags=%u", (void *)*stream, flags);
    return cuCtxGetCurrent((CUcontext *)*stream);
}

int cuStreamGetCtx(CUstream stream, CUcontext *context) {
    if ((uintptr_t)stream <= 2) return cuCtxGetCurrent(context); /* the built-in streams */
    *context = *(CUcontext *)stream;
    return OK;
}

int cuStreamDestroy_v2(CUstream stream) { NOTE("%p", (void *)stream); free(stream); return OK; }
int cuStreamSynchronize(CUstream stream) { NOTE("%p", (void *)stream); return OK; }
int cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { NOTE("%p", (void *)stream); return OK; }
int cuEventCreate(CUevent *event, unsigned flags) { *event = malloc(1); return OK; }
int cuEventDestroy_v2(CUevent event) { free(event); return OK; }
int cuEventRecord(CUevent event, CUstream stream) { NOTE("%p", (void *)stream); return OK; }
int cuEventSynchronize(CUevent event) { NOTE("%p", (void *)event); return OK; }

/* ---- Memory ---- */

typedef struct Block { struct Block *next; size_t size; uint8_t data[]; } Block;
static Block *blocks;

/* The live block that holds all of [start, start + size), or NULL. */
static Block *find_block(CUdeviceptr start, size_t size) {
    pthread_mutex_lock(&lock);
    Block *b = blocks;
    while (b && !(start >= (CUdeviceptr)b->data && start + size <= (CUdeviceptr)b->data + b->size)) b = b->next;
    pthread_mutex_unlock(&lock);
    return b;
}

long standin_live_bytes(void) {
    long total = 0;
    pthread_mutex_lock(&lock);
    for (Block *b = blocks; b; b = b->next) total += b->size;
    pthread_mutex_unlock(&lock);
    return total;
}

void *standin_alloc(size_t size) {
    Block *b = malloc(sizeof *b + size);
    if (!b) abort();
    b->size = size;
    memset(b->data, 0xAA, size);
    pthread_mutex_lock(&lock);
    b->next = blocks;
    blocks = b;
    pthread_mutex_unlock(&lock);
    return b->data;
}

int standin_free(void *data) {
    pthread_mutex_lock(&lock);
    Block **link = &blocks;
    while (*link && (*link)->data != data) link = &(*link)->next;
    Block *b = *link;
    if (b) *link = b->next;
    pthread_mutex_unlock(&lock);
    if (!b) return data ? INVALID_VALUE : OK;
    explicit_bzero(b->data, b->size);
    free(b);
    return OK;
}

int cuMemAlloc_v2(CUdeviceptr *pointer, size_t size) {
    NOTE("%zu", size);
    if (!depth) return INVALID_CONTEXT;
    *pointer = (CUdeviceptr)standin_alloc(size);
    return OK;
}

int cuMemAllocPitch_v2(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height, unsigned element) {
    *pitch = (width + 511) & ~(size_t)511;
    return cuMemAlloc_v2(pointer, *pitch * height);
}

int cuMemFree_v2(CUdeviceptr pointer) { NOTE("%llx", pointer); return standin_free((void *)pointer); }
int cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream) { return cuMemAlloc_v2(pointer, size); }
int cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) { return cuMemFree_v2(pointer); }

int cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr pointer) {
    Block *b = find_block(pointer, 1);
    if (!b) return INVALID_VALUE;
    if (base) *base = (CUdeviceptr)b->data;
    if (size) *size = b->size;
    return OK;
}

int cuPointerGetAttribute(void *out, int attribute, CUdeviceptr pointer) {
    enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE_POINTER = 3, DEVICE_ORDINAL = 9 };
    NOTE("%d", attribute);
    if (!find_block(pointer, 1)) return INVALID_VALUE;
    if (attribute == CONTEXT) *(CUcontext *)out = (CUcontext)&primary_context;
    else if (attribute == MEMORY_TYPE) *(int *)out = CU_MEMORYTYPE_DEVICE;
    else if (attribute == DEVICE_POINTER) *(CUdeviceptr *)out = pointer;
    else if (attribute == DEVICE_ORDINAL) *(int *)out = 0;
    else return NOT_SUPPORTED;
    return OK;
}

int cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *c, CUstream stream) {
    NOTE("%zux%zu on %p", c->WidthInBytes, c->Height, (void *)stream);
    if (!depth) return INVALID_CONTEXT;
    if (!c->Height || standin_is_idle()) return OK;
    int from_host = c->srcMemoryType == CU_MEMORYTYPE_HOST, to_host = c->dstMemoryType == CU_MEMORYTYPE_HOST;
    const uint8_t *from = from_host ? c->srcHost : (void *)c->srcDevice;
    uint8_t *to = to_host ? c->dstHost : (void *)c->dstDevice;
    from += c->srcY * c->srcPitch + c->srcXInBytes;
    to += c->dstY * c->dstPitch + c->dstXInBytes;
    if (!from_host && !find_block((CUdeviceptr)from, (c->Height - 1) * c->srcPitch + c->WidthInBytes)) return INVALID_VALUE;
    if (!to_host && !find_block((CUdeviceptr)to, (c->Height - 1) * c->dstPitch + c->WidthInBytes)) return INVALID_VALUE;
    for (size_t row = 0; row < c->Height; row++)
        memcpy(to + row * c->dstPitch, from + row * c->srcPitch, c->WidthInBytes);
    return OK;
}

int cuMemcpy2D_v2(const CUDA_MEMCPY2D *copy) { return cuMemcpy2DAsync_v2(copy, NULL); }

int cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    NOTE("%zu on %p", size, (void *)stream);
    if (!find_block(from, size)) return INVALID_VALUE;
    memcpy(to, (void *)from, size);
    return OK;
}

int cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) { return cuMemcpyDtoHAsync_v2(to, from, size, NULL); }

int cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size) {
    if (!find_block(to, size)) return INVALID_VALUE;
    memcpy((void *)to, from, size);
    return OK;
}
