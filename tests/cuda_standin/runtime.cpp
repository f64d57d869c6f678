// The functions of the CUDA runtime that torch and TensorPipe call. Preloading puts them before the real ones.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <string>

#include "gpus.h"

#define RETURN_IF_FAILED \
    if (machine().sticky_error) return machine().sticky_error

namespace {

constexpr size_t EVENTS_BYTES = sizeof(Event) << 22;
constexpr int PINNED = -1;
thread_local int current_gpu = 0;

// What an IPC handle holds. `extent` is a block's size, or an event's index.
struct Handle {
    int pid, fd;
    long extent;
};

Stream &stream_here(cudaStream_t handle) { return stream_of(handle, current_gpu); }
Event &event_of(cudaEvent_t handle) { return *reinterpret_cast<Event *>(handle); }

// Unlike `kill`, this sees through a zombie.
bool is_alive(int pid) { return !access(("/proc/" + std::to_string(pid) + "/exe").c_str(), F_OK); }

// A wait for the latest record of the event. It also ends if the process that made that is gone.
std::function<void()> wait_for(Event &event) {
    return [&event, turn = event.recorded.load(), recorder = event.recorder.load()] {
        while (event.reached < turn && is_alive(recorder)) usleep(20);
    };
}

void *map_file(int fd, size_t size) { return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0); }

int new_file(size_t size) {
    int fd = memfd_create("gpu", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, size)) {
        perror("The stand-in GPU cannot make a file for its memory");
        abort();
    }
    return fd;
}

void *map_from_peer(const Handle &handle, size_t size) {
    int fd = open(("/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd)).c_str(), O_RDWR);
    if (fd < 0) return nullptr;
    void *memory = map_file(fd, size);
    close(fd);
    return memory;
}

void *add_block(void *memory, Block block) {
    std::lock_guard held(machine().lock);
    machine().blocks[(char *)memory] = block;
    return memory;
}

Block remove_block(void *memory) {
    std::lock_guard held(machine().lock);
    Block block = machine().blocks.extract((char *)memory).mapped();
    munmap(memory, block.size);
    return block;
}

void drain_gpu(int gpu) {
    std::unique_lock held(machine().lock);
    auto streams = machine().gpus[gpu].streams;
    held.unlock();
    for (Stream *stream : streams) stream->drain();
}

cudaError_t refuse_real_kernel() {
    fputs("The stand-in GPU cannot run a compiled kernel. Give its operator a body in standin.py.\n", stderr);
    return cudaSuccess;
}

template <typename T, typename V>
cudaError_t answer(T *place, V value) {
    *place = value;
    return cudaSuccess;
}

}  // namespace

extern "C" {

// Devices.

cudaError_t cudaGetDeviceCount(int *count) {
    machine().counts[DRIVER_LOADS]++;
    return answer(count, GPU_COUNT);
}

cudaError_t cudaGetDevice(int *gpu) { return answer(gpu, current_gpu); }
cudaError_t cudaSetDevice(int gpu) { return gpu < GPU_COUNT ? answer(&current_gpu, gpu) : cudaErrorInvalidDevice; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDA_VERSION_NUMBER); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDA_VERSION_NUMBER); }
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) { return answer(value, 0); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return answer(can, 0); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int gpu) {
    *properties = {};
    properties->uuid.bytes[0] = 1 + gpu;
    strcpy(properties->name, "Stand-in");
    properties->major = 9;
    properties->totalGlobalMem = GPU_BYTES;
    properties->unifiedAddressing = 1;
    properties->multiProcessorCount = 132;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 2048;
    for (int axis = 0; axis < 3; axis++) properties->maxGridSize[axis] = properties->maxThreadsDim[axis] = 1024;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    machine().counts[SYNCS]++;
    drain_gpu(current_gpu);
    return machine().sticky_error;
}

// Streams.

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    return answer(greatest, -3);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned, int priority) {
    std::lock_guard held(machine().lock);
    Stream *stream = machine().gpus[current_gpu].streams.emplace_back(new Stream(current_gpu, priority));
    return answer(handle, reinterpret_cast<cudaStream_t>(stream));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags) {
    return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int *priority) {
    return answer(priority, stream_here(handle).priority);
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    machine().counts[SYNCS]++;
    stream_here(handle).drain();
    return machine().sticky_error;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    RETURN_IF_FAILED;
    return stream_here(handle).is_idle() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamAddCallback(cudaStream_t handle, cudaStreamCallback_t callback, void *argument, unsigned) {
    stream_here(handle).enqueue([=] { callback(handle, cudaSuccess, argument); });
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void *argument) {
    stream_here(handle).enqueue([=] { function(argument); });
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) { return refuse_real_kernel(); }
cudaError_t __cudaLaunchKernel(void *, dim3, dim3, void **, size_t, cudaStream_t) { return refuse_real_kernel(); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
    return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus *status, unsigned long long *, cudaGraph_t *,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **, size_t *) {
    return answer(status, cudaStreamCaptureStatusNone);
}

// Memory.

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    RETURN_IF_FAILED;
    *total = GPU_BYTES;
    return answer(free, GPU_BYTES - machine().gpus[current_gpu].used_bytes);
}

cudaError_t cudaMalloc(void **memory, size_t size) {
    RETURN_IF_FAILED;
    auto &used = machine().gpus[current_gpu].used_bytes;
    if (used + (long)size > GPU_BYTES) return cudaErrorMemoryAllocation;
    used += size;
    int fd = new_file(size);
    return answer(memory, add_block(map_file(fd, size), {size, current_gpu, fd}));
}

cudaError_t cudaFree(void *memory) {
    Block block;
    if (machine().find_block(memory, block)) {
        drain_gpu(block.gpu);
        close(remove_block(memory).fd);
        machine().gpus[block.gpu].used_bytes -= block.size;
    }
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned) {
    machine().counts[PINNED_BYTES] += size;
    void *mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return answer(memory, add_block(mapped, {size, PINNED, -1}));
}

cudaError_t cudaMallocHost(void **memory, size_t size) { return cudaHostAlloc(memory, size, 0); }

cudaError_t cudaFreeHost(void *memory) {
    machine().counts[PINNED_BYTES] -= remove_block(memory).size;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
    *attributes = {};
    if (Block block; machine().find_block(address, block)) {
        attributes->type = block.gpu == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = std::max(block.gpu, 0);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind, cudaStream_t handle) {
    RETURN_IF_FAILED;
    stream_here(handle).enqueue([=] { memmove(to, from, size); });
    if (kind != cudaMemcpyDeviceToHost && kind != cudaMemcpyHostToDevice) {
        machine().counts[DEVICE_COPIES]++;
        return cudaSuccess;
    }
    bool is_to_host = kind == cudaMemcpyDeviceToHost;
    machine().counts[is_to_host ? BYTES_TO_HOST : BYTES_TO_DEVICE] += size;
    Block pinned;  // A copy is only asynchronous with that.
    return machine().find_block(is_to_host ? to : from, pinned) ? cudaSuccess : cudaStreamSynchronize(handle);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t size, cudaStream_t handle) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, handle);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t handle) {
    RETURN_IF_FAILED;
    stream_here(handle).enqueue([=] { memset(to, value, size); });
    return cudaSuccess;
}

// Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *handle, unsigned) {
    RETURN_IF_FAILED;
    Machine &all = machine();
    std::lock_guard held(all.lock);
    if (!all.events) all.events = (Event *)map_file(all.events_fd = new_file(EVENTS_BYTES), EVENTS_BYTES);
    Event *event = all.events + all.event_count++;
    event->gpu = current_gpu;
    return answer(handle, reinterpret_cast<cudaEvent_t>(event));
}

cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
    RETURN_IF_FAILED;
    Event &event = event_of(handle);
    Stream &stream = stream_here(on);
    bool is_own = machine().events <= &event && &event < machine().events + machine().event_count;
    if (is_own && event.gpu != stream.gpu) return cudaErrorInvalidResourceHandle;
    event.recorder = getpid();
    auto reach = [&event, turn = ++event.recorded] {
        for (long seen = event.reached; seen < turn && !event.reached.compare_exchange_weak(seen, turn);) {
        }
    };
    stream.is_idle() ? reach() : stream.enqueue(reach);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned) {
    return cudaEventRecord(handle, on);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
    RETURN_IF_FAILED;
    return event_of(handle).reached >= event_of(handle).recorded ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
    machine().counts[SYNCS]++;
    wait_for(event_of(handle))();
    return machine().sticky_error;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t on, cudaEvent_t handle, unsigned) {
    RETURN_IF_FAILED;
    Event &event = event_of(handle);
    if (event.reached < event.recorded) stream_here(on).enqueue(wait_for(event));
    return cudaSuccess;
}

// Between processes.

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *memory) {
    Block block;
    if (!machine().find_block(memory, block)) return cudaErrorInvalidValue;
    *handle = {};
    return answer(reinterpret_cast<Handle *>(handle), Handle{getpid(), block.fd, (long)block.size});
}

cudaError_t cudaIpcOpenMemHandle(void **memory, cudaIpcMemHandle_t opaque, unsigned) {
    auto &handle = reinterpret_cast<Handle &>(opaque);
    void *mapped = map_from_peer(handle, handle.extent);
    return mapped ? answer(memory, add_block(mapped, {(size_t)handle.extent, current_gpu, -1})) : cudaErrorInvalidValue;
}

cudaError_t cudaIpcCloseMemHandle(void *) { return cudaSuccess; }

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, cudaEvent_t event) {
    *handle = {};
    return answer(reinterpret_cast<Handle *>(handle),
                  Handle{getpid(), machine().events_fd, &event_of(event) - machine().events});
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t opaque) {
    auto &handle = reinterpret_cast<Handle &>(opaque);
    auto *events = (Event *)map_from_peer(handle, EVENTS_BYTES);
    return events ? answer(event, reinterpret_cast<cudaEvent_t>(events + handle.extent)) : cudaErrorInvalidValue;
}

}  // extern "C"
