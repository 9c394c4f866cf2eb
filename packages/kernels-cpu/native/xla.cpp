// One handler of XLA's foreign function interface for all kernels. It works on XLA's own threads.
#include "call.h"
#include "xla/ffi/api/c_api.h"

namespace {

constexpr int kMostTensors = 52;  // As many as the bits of a double that say which are present.

bool failed(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) api->XLA_FFI_Error_Destroy(&args);
  return error;
}

void share(const Call& call, void (*work)(void*), void* job, int64_t threads) {
  auto* frame = static_cast<const XLA_FFI_CallFrame*>(call.pool);
  XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame->ctx, work,
                                           job};
  while (--threads)
    if (failed(frame->api, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) work(job);
  work(job);
}

Tensor tensor_of(const void* given) {
  auto* buffer = static_cast<const XLA_FFI_Buffer*>(given);
  Tensor tensor = {static_cast<char*>(buffer->data), buffer->dtype, {1, 1, 1, 1}, {}};
  for (int64_t axis = buffer->rank, stride = 1; axis--; stride *= buffer->dims[axis]) {
    tensor.shape[axis] = buffer->dims[axis];
    tensor.strides[axis] = buffer->dims[axis] == 1 ? 0 : stride;
  }
  return tensor;
}

}  // namespace

// The attributes are `kernel`, and `numbers`: the instruction set, which tensors are present, and the kernel's own.
extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* meshwright_xla(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    metadata->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return nullptr;
  }
  auto* name = static_cast<XLA_FFI_ByteSpan*>(frame->attrs.attrs[0]);
  auto* numbers = static_cast<const double*>(static_cast<XLA_FFI_Array*>(frame->attrs.attrs[1])->data);
  Tensor tensors[kMostTensors] = {};
  for (int64_t i = 0, next = 0, inputs = frame->args.size; i < kMostTensors; i++) {
    if (!(static_cast<int64_t>(numbers[1]) >> i & 1)) continue;
    tensors[i] = tensor_of(next < inputs ? frame->args.args[next] : frame->rets.rets[next - inputs]);
    next++;
  }
  Call call = {tensors, numbers + 2, 1, share, frame};
  XLA_FFI_ThreadPool_NumThreads_Args pool = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx,
                                             &call.threads};
  if (failed(frame->api, frame->api->XLA_FFI_ThreadPool_NumThreads(&pool))) call.threads = 1;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                     run_kernel(numbers[0], name->ptr, name->len, call), XLA_FFI_Error_Code_INTERNAL};
  return error.message ? frame->api->XLA_FFI_Error_Create(&error) : nullptr;
}
