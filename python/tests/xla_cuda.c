// Plays XLA's part for the CUDA handler, with the structures of JAX's own header.
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

typedef void* Memory(size_t bytes, void* address);

struct XLA_FFI_ExecutionContext {
    void* stream;
    Memory *allocate, *release;
};

static XLA_FFI_Error* create_error(XLA_FFI_Error_Create_Args* args) { return (XLA_FFI_Error*)strdup(args->message); }

static void destroy_error(XLA_FFI_Error_Destroy_Args* args) { free(args->error); }

static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
    if (args->struct_size < XLA_FFI_Stream_Get_Args_STRUCT_SIZE) abort();
    args->stream = args->ctx->stream;
    return NULL;
}

static XLA_FFI_Error* allocate(XLA_FFI_DeviceMemory_Allocate_Args* args) {
    if (args->struct_size < XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE) abort();
    args->data = args->ctx->allocate(args->size, NULL);
    return args->data ? NULL : (XLA_FFI_Error*)strdup("no memory");
}

static XLA_FFI_Error* release(XLA_FFI_DeviceMemory_Free_Args* args) {
    if (args->struct_size < XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE) abort();
    args->ctx->release(args->size, args->data);
    return NULL;
}

// Two matrices of floats go in, and one of floats and one of split indices come out. It gives the error, if any.
const char* call(XLA_FFI_Handler* handler, const char* text, void* data[4], int64_t dims[4][3], void* stream,
                 Memory* allocator, Memory* releaser) {
    static const XLA_FFI_Api api = {
        .XLA_FFI_Error_Create = create_error,
        .XLA_FFI_Error_Destroy = destroy_error,
        .XLA_FFI_Stream_Get = get_stream,
        .XLA_FFI_DeviceMemory_Allocate = allocate,
        .XLA_FFI_DeviceMemory_Free = release,
    };
    XLA_FFI_Buffer buffers[4];
    void* list[4];
    for (int k = 0; k < 4; k++) {
        XLA_FFI_DataType dtype = k < 3 ? XLA_FFI_DataType_F32 : XLA_FFI_DataType_S32;
        buffers[k] = (XLA_FFI_Buffer){.dtype = dtype, .data = data[k], .rank = k < 3 ? 2 : 3, .dims = dims[k]};
        list[k] = &buffers[k];
    }
    XLA_FFI_ExecutionContext context = {stream, allocator, releaser};
    XLA_FFI_AttrType kind = XLA_FFI_AttrType_STRING;
    XLA_FFI_ByteSpan name = {"call", 4}, value = {text, strlen(text)}, *names = &name;
    void* values = &value;
    XLA_FFI_CallFrame frame = {
        .api = &api,
        .ctx = &context,
        .stage = XLA_FFI_ExecutionStage_EXECUTE,
        .args = {.size = 2, .args = list},
        .rets = {.size = 2, .rets = list + 2},
        .attrs = {.size = 1, .types = &kind, .names = &names, .attrs = &values},
    };
    return (const char*)handler(&frame);
}
