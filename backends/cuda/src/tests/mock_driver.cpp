// Stands in for libcuda and libnvrtc, so that the launcher can be tested without a GPU. A "cubin" is its
// source text, kernels come from the emulator's library, and a stream does nothing until it is waited for.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "../../emulator/scheduler.h"

#define REQUIRE(condition) \
    if (!(condition)) std::fprintf(stderr, "the mock driver needs %s\n", #condition), std::abort()

namespace {

using qcc::emulator::Buffer, qcc::emulator::Entry, qcc::emulator::Launch;
using Work = std::vector<std::function<void()>>;

struct Stream {
    Work queued;
    Work* capture = nullptr;
};

struct Function {
    Entry entry;
    int parameters, threads;
    unsigned shared_limit = 48 << 10;
};

struct Attribute {
    int id, padding, value;
};

struct Config {
    unsigned grid[3], block[3], shared_bytes;
    Stream* stream;
    Attribute* attributes;
    unsigned attribute_count;
};

constexpr int OUT_OF_MEMORY = 2, NO_DEVICE = 100, CAPABILITY_MAJOR = 75, MEMORY_POOLS = 115, SHARED_LIMIT = 8, EARLY_START = 6;

thread_local void* current_context;
std::map<char*, size_t> allocations;

long setting(const char* name, long usual) { return std::getenv(name) ? std::atol(std::getenv(name)) : usual; }

void* emulated(const std::string& name) {
    void* symbol = dlsym(dlopen(std::getenv("MOCK_KERNELS"), RTLD_NOW), name.c_str());
    REQUIRE(symbol);
    return symbol;
}

size_t bytes_from(char* address) {
    auto after = allocations.upper_bound(address);
    REQUIRE(after != allocations.begin());
    const auto [start, bytes] = *--after;
    REQUIRE(address <= start + bytes);
    return start + bytes - address;
}

int enqueue(Stream* stream, std::function<void()> work) {
    REQUIRE(current_context && !stream->capture);
    stream->queued.push_back(work);
    return 0;
}

// Counts what passes between the host and the device, which a test can limit.
void cross(size_t bytes) {
    static long crossed;
    REQUIRE((crossed += bytes) <= setting("MOCK_CROSSING_BYTES", 1 << 30));
}

template <class T>
int give(T* place, T value) {
    *place = value;
    return 0;
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return give(major, 13) + give(minor, 0); }
int nvrtcCreateProgram(std::string** program, const char* source) { return give(program, new std::string(source)); }
int nvrtcCompileProgram() { return 0; }
int nvrtcGetCUBINSize(std::string* program, size_t* size) { return give(size, program->size() + 1); }
int nvrtcGetCUBIN(std::string* program, char* cubin) { return !std::strcpy(cubin, program->c_str()); }
int nvrtcDestroyProgram(std::string** program) { return delete *program, 0; }

int cuInit() { return setting("MOCK_GPUS", 1) ? 0 : NO_DEVICE; }
int cuDriverGetVersion(int* version) { return give<int>(version, setting("MOCK_DRIVER", 13000)); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char* name) { return !std::strcpy(name, "Mock GPU"); }
int cuDeviceGetAttribute(int* value, int attribute) {
    return give<int>(value, attribute == CAPABILITY_MAJOR ? setting("MOCK_CAPABILITY", 9) : attribute == MEMORY_POOLS);
}
int cuDevicePrimaryCtxRetain(void** context) { return give<void*>(context, &allocations); }
int cuDevicePrimaryCtxRelease_v2() { return 0; }
int cuCtxGetCurrent(void** context) { return give(context, current_context); }
int cuCtxSetCurrent(void* context) { return give(&current_context, context); }

int cuStreamCreate(Stream** stream) { return give(stream, new Stream); }
int cuStreamSynchronize(Stream* stream) {
    REQUIRE(!stream->capture);
    for (auto& work : stream->queued) work();
    stream->queued.clear();
    return 0;
}
int cuStreamDestroy_v2(Stream* stream) { return cuStreamSynchronize(stream), delete stream, 0; }

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    *free = *total = setting("MOCK_MEMORY", 1 << 30);
    for (auto [start, bytes] : allocations) *free -= bytes;
    return 0;
}
int cuMemAllocAsync(char** memory, size_t bytes) {
    size_t free, total;
    cuMemGetInfo_v2(&free, &total);
    if (bytes > free) return OUT_OF_MEMORY;
    *memory = static_cast<char*>(std::memset(std::aligned_alloc(256, (bytes + 255) / 256 * 256), 0xa5, bytes));
    allocations[*memory] = bytes;
    return 0;
}
int cuMemFreeAsync(char* memory, Stream* stream) {
    stream->queued.push_back([=] { allocations.erase(memory), std::free(memory); });
    return 0;
}
int cuMemsetD8Async(char* to, unsigned char value, size_t bytes, Stream* stream) {
    REQUIRE(bytes <= bytes_from(to));
    return enqueue(stream, [=] { std::memset(to, value, bytes); });
}
int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    REQUIRE(bytes <= bytes_from(to));
    cross(bytes);
    return enqueue(stream, [to, staged = std::string(from, bytes)] { staged.copy(to, staged.size()); });
}
int cuMemcpyDtoHAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
    REQUIRE(bytes <= bytes_from(from));
    cross(bytes);
    return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}
int cuMemcpyDtoDAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
    REQUIRE(bytes <= bytes_from(to) && bytes <= bytes_from(from) && (to + bytes <= from || from + bytes <= to));
    return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

int cuModuleLoadData(std::string** module, const char* cubin) { return give(module, new std::string(cubin)); }
int cuModuleUnload(std::string* module) { return delete module, 0; }
int cuModuleGetFunction(Function** function, std::string* module, const char* name) {
    const size_t start = module->find(std::string(") ") + name + "(");
    REQUIRE(start != std::string::npos);
    int parameters = 1;
    for (size_t i = start + 1; (*module)[i] != ')'; ++i) parameters += (*module)[i] == ',';
    const int threads = std::atoi(module->c_str() + module->rfind('(', start) + 1);
    return give(function, new Function{Entry(emulated(std::string("call_") + name)), parameters, threads});
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
    REQUIRE(attribute == SHARED_LIMIT);
    return give<unsigned>(&function->shared_limit, value);
}

int cuLaunchKernelEx(const Config* config, Function* function, char*** parameters, void* extra) {
    REQUIRE(!extra && config->grid[0] > 0 && config->grid[1] * config->grid[2] * config->block[1] * config->block[2] == 1);
    REQUIRE(int(config->block[0]) <= function->threads && config->shared_bytes <= function->shared_limit);
    Work* capture = config->stream->capture;
    // Only a kernel that follows a kernel can start early, and only from sm_90 on.
    REQUIRE(config->attribute_count == (capture && !capture->empty() && setting("MOCK_CAPABILITY", 9) >= 9));
    REQUIRE(!config->attribute_count || (config->attributes->id == EARLY_START && config->attributes->value == 1));
    std::vector<Buffer> buffers;
    for (int i = 0; i < function->parameters; ++i) buffers.push_back({*parameters[i], bytes_from(*parameters[i])});
    const auto run = [buffers, function, config = *config] {
        const Launch launch{function->entry, buffers.data(), config.grid[0], config.block[0], config.shared_bytes};
        void* machine = reinterpret_cast<void* (*)(long long)>(emulated("qcc_create_machine"))(0);
        REQUIRE(!reinterpret_cast<const char* (*)(void*, const Launch*)>(emulated("qcc_launch"))(machine, &launch));
        reinterpret_cast<void (*)(void*)>(emulated("qcc_destroy_machine"))(machine);
    };
    return capture ? (capture->push_back(run), 0) : enqueue(config->stream, run);
}

int cuStreamBeginCapture_v2(Stream* stream) { return give(&stream->capture, new Work); }
int cuStreamEndCapture(Stream* stream, Work** graph) { return give(graph, stream->capture) + give<Work*>(&stream->capture, nullptr); }
int cuGraphInstantiateWithFlags(Work** executable, Work* graph) { return give(executable, new Work(*graph)); }
int cuGraphDestroy(Work* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Work* executable) { return delete executable, 0; }
int cuGraphLaunch(Work* executable, Stream* stream) {
    for (auto& work : *executable) enqueue(stream, work);
    return 0;
}

int cuEventCreate(Stream*** event) { return give(event, new Stream*); }
int cuEventRecord(Stream** event, Stream* stream) { return give(event, stream); }
int cuEventSynchronize(Stream** event) { return cuStreamSynchronize(*event); }
int cuEventElapsedTime_v2(float* milliseconds) { return give(milliseconds, 1.0f); }
int cuEventDestroy_v2(Stream** event) { return delete event, 0; }
}
