// The parts of TensorFlow's C API that the ops use. They are declared here and looked up at run
// time, so that one build serves every release.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "engine/gateway.h"

namespace adaptrain::tf {

struct RawStatus;
struct RawTensor;
struct RawShape;
struct Definition;
struct KernelBuilder;
struct Construction;
struct Context;
struct ShapeContext;
struct Done;

struct StringView {
  const char* data;
  size_t size;
};

// The numbers that TensorFlow and XLA share.
enum Code : uint8_t { kOk = 0, kUnknown = 2, kInvalidArgument = 3, kFailedPrecondition = 9 };

Code code_of(Gateway::Fault fault);

// A function of a library that is loaded already. Throws std::runtime_error if there is none.
class Symbol {
 public:
  explicit Symbol(const char* name, const char* library = "libtensorflow_framework.so.2");

  template <typename Function>
  operator Function*() const {  // NOLINT(misc-explicit-constructor): the target gives the type.
    return reinterpret_cast<Function*>(address_);
  }

 private:
  void* address_ = nullptr;
};

struct Api {
  template <typename Function>
  using To = Function*;

  To<RawStatus*()> new_status = Symbol("TF_NewStatus");
  To<void(RawStatus*)> delete_status = Symbol("TF_DeleteStatus");
  To<void(RawStatus*, int, const char*)> set_status = Symbol("TF_SetStatus");
  To<int(const RawStatus*)> code = Symbol("TF_GetCode");
  To<const char*(const RawStatus*)> message = Symbol("TF_Message");

  To<RawTensor*(int, const int64_t*, int, void*, size_t, To<void(void*, size_t, void*)>, void*)>
      new_tensor = Symbol("TF_NewTensor");
  To<void(RawTensor*)> delete_tensor = Symbol("TF_DeleteTensor");
  To<int(const RawTensor*)> type = Symbol("TF_TensorType");
  To<int(const RawTensor*)> dimensions = Symbol("TF_NumDims");
  To<int64_t(const RawTensor*, int)> extent = Symbol("TF_Dim");
  To<void*(const RawTensor*)> data = Symbol("TF_TensorData");
  To<size_t(const RawTensor*)> bytes = Symbol("TF_TensorByteSize");

  To<Definition*(const char*)> new_definition = Symbol("TF_NewOpDefinitionBuilder");
  To<void(Definition*, const char*)> add_attribute = Symbol("TF_OpDefinitionBuilderAddAttr");
  To<void(Definition*, const char*)> add_input = Symbol("TF_OpDefinitionBuilderAddInput");
  To<void(Definition*, const char*)> add_output = Symbol("TF_OpDefinitionBuilderAddOutput");
  To<void(Definition*, bool)> set_stateful = Symbol("TF_OpDefinitionBuilderSetIsStateful");
  To<void(Definition*, To<void(ShapeContext*, RawStatus*)>)> set_shape_function =
      Symbol("TF_OpDefinitionBuilderSetShapeInferenceFunction");
  To<void(Definition*, RawStatus*)> register_definition = Symbol("TF_RegisterOpDefinition");

  To<RawShape*()> new_shape = Symbol("TF_NewShapeHandle");
  To<void(RawShape*)> delete_shape = Symbol("TF_DeleteShapeHandle");
  To<int64_t(ShapeContext*)> input_shapes = Symbol("TF_ShapeInferenceContextNumInputs");
  To<void(ShapeContext*, int, RawShape*, RawStatus*)> input_shape =
      Symbol("TF_ShapeInferenceContextGetInput");
  To<void(ShapeContext*, int, RawShape*, RawStatus*)> set_output_shape =
      Symbol("TF_ShapeInferenceContextSetOutput");
  To<RawShape*(ShapeContext*)> scalar_shape = Symbol("TF_ShapeInferenceContextScalar");
  To<RawShape*(ShapeContext*, size_t)> vector_shape =
      Symbol("TF_ShapeInferenceContextVectorFromSize");
  To<int64_t(ShapeContext*, RawShape*)> rank_of_shape = Symbol("TF_ShapeInferenceContextRank");
  To<void(ShapeContext*, RawShape*, int64_t, int64_t, RawShape*, RawStatus*)> subshape =
      Symbol("TF_ShapeInferenceContextSubshape");
  To<void(ShapeContext*, RawShape*, RawShape*, RawShape*, RawStatus*)> concatenate_shapes =
      Symbol("TF_ShapeInferenceContextConcatenateShapes");

  To<KernelBuilder*(const char*, const char*, To<void*(Construction*)>,
                    To<void(void*, Context*, Done*)>, To<void(void*)>)>
      new_kernel = Symbol("TF_NewAsyncKernelBuilder");
  To<void(const char*, KernelBuilder*, RawStatus*)> register_kernel =
      Symbol("TF_RegisterKernelBuilder");
  To<void(Construction*, const char*, int64_t*, RawStatus*)> integer_attribute =
      Symbol("TF_OpKernelConstruction_GetAttrInt64");
  To<void(Construction*, const char*, unsigned char*, RawStatus*)> flag_attribute =
      Symbol("TF_OpKernelConstruction_GetAttrBool");
  To<void(Construction*, const char*, int32_t*, int32_t*, RawStatus*)> attribute_size =
      Symbol("TF_OpKernelConstruction_GetAttrSize");
  To<void(Construction*, const char*, char*, size_t, RawStatus*)> string_attribute =
      Symbol("TF_OpKernelConstruction_GetAttrString");
  To<StringView(Construction*)> node_name = Symbol("TF_OpKernelConstruction_GetName");
  To<void(Construction*, RawStatus*)> fail_construction = Symbol("TF_OpKernelConstruction_Failure");

  To<int(Context*)> inputs = Symbol("TF_NumInputs");
  To<void(Context*, int, RawTensor**, RawStatus*)> input = Symbol("TF_GetInput");
  To<uint64_t(Context*)> frame = Symbol("TF_GetFrameId");
  To<int64_t(Context*)> iteration = Symbol("TF_GetIterId");
  To<RawTensor*(Context*, const int*, int, int, const int64_t*, int, int*, RawStatus*)>
      forward_or_allocate = Symbol("TF_ForwardInputOrAllocateOutput");
  To<int(Context*, int)> output_type = Symbol("TF_ExpectedOutputDataType");
  To<void(Context*, int, const RawTensor*, RawStatus*)> set_output = Symbol("TF_SetOutput");
  To<void(Context*, RawStatus*)> fail = Symbol("TF_OpKernelContext_Failure");
  To<void(Done*)> finish = Symbol("TF_RunAsyncOpKernelDoneCallback");
};

// The first call throws if this TensorFlow lacks a function.
const Api& api();

// What finishes an op, in a form that outlives the call of the kernel that got it.
std::function<void()> keep(Done* done);

class Failure : public std::runtime_error {
 public:
  Failure(int status_code, const std::string& text) : runtime_error(text), code(status_code) {}

  int code;
};

class Status {
 public:
  Status() : raw_(api().new_status(), api().delete_status) {}
  explicit Status(const Failure& failure);

  RawStatus* get() const { return raw_.get(); }
  // Throws Failure unless it is good.
  void check() const;

 private:
  std::unique_ptr<RawStatus, void (*)(RawStatus*)> raw_;
};

// Calls a function whose last parameter is a status, and throws Failure unless that is good.
template <typename Function, typename... Arguments>
auto checked(Function function, Arguments... arguments) {
  const Status status;
  if constexpr (std::is_void_v<decltype(function(arguments..., status.get()))>) {
    function(arguments..., status.get());
    status.check();
  } else {
    auto* result = function(arguments..., status.get());
    status.check();
    return result;
  }
}

}  // namespace adaptrain::tf
