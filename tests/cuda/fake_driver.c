/* Stands in for libcuda. The compiler holds these definitions to NVIDIA's own header. */
#include <cuda.h>
#include <stdio.h>
#include <string.h>

char calls[4096];
char failing[64];

static CUresult note(const char *name, size_t a, size_t b, size_t c, size_t d) {
    sprintf(calls + strlen(calls), "%s %zx %zx %zx %zx\n", name, a, b, c, d);
    return strcmp(name, failing) ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ? "INVALIDATED" : NULL;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return note("copy", to, from, size, (size_t)stream);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return note("begin", (size_t)stream, mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 0, 0);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    CUresult status = note("end", (size_t)stream, 0, 0, 0);
    *graph = status ? NULL : (CUgraph)0xa00000000;
    return status;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    *executable = (CUgraphExec)0xb00000000;
    return note("instantiate", (size_t)graph, flags, 0, 0);
}

CUresult cuGraphDestroy(CUgraph graph) { return note("discard", (size_t)graph, 0, 0, 0); }

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    return note("replay", (size_t)executable, (size_t)stream, 0, 0);
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return note("destroy", (size_t)executable, 0, 0, 0);
}
