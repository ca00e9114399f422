#include <nanobind/ndarray.h>

#include "arrays.hpp"
#include "dlpack_types.hpp"

namespace ringfeed::python {
namespace {

/// The start of DLPack 1.3's DLPackExchangeAPI, which recent releases of torch offer.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older;
  std::array<void*, 3> unused;
  /// Describes a tensor without owning it, in a tenth of the time that a capsule takes.
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
};

// Never released: they last as long as torch does.
struct {
  nb::handle tensor_type;
  nb::handle to_dlpack;
  nb::handle from_numpy;
  nb::handle requires_grad;
  nb::handle is_neg;
  nb::handle is_conj;
  nb::handle dtype;
  nb::handle base;
  std::array<nb::handle, 2> byte_dtypes;
  const ExchangeApi* exchange = nullptr;
} torch;

void use_torch(nb::handle module, nb::object to_dlpack) {
  const auto attribute = [&](const char* name) { return nb::getattr(module, name).release(); };
  const nb::handle tensor_type = attribute("Tensor");
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* capsule_name = "dlpack_exchange_api";
  const auto* const exchange =
      static_cast<const ExchangeApi*>(PyCapsule_IsValid(capsule.ptr(), capsule_name) != 0
                                          ? PyCapsule_GetPointer(capsule.ptr(), capsule_name)
                                          : nullptr);
  const bool is_usable =
      exchange != nullptr && exchange->major_version == 1 && exchange->describe != nullptr;
  torch = {tensor_type,
           to_dlpack.release(),
           attribute("from_numpy"),
           PyUnicode_InternFromString("requires_grad"),
           PyUnicode_InternFromString("is_neg"),
           PyUnicode_InternFromString("is_conj"),
           PyUnicode_InternFromString("dtype"),
           PyUnicode_InternFromString("_base"),
           {attribute("uint8"), attribute("int8")},
           is_usable ? exchange : nullptr};
}

// Returns what keeps the memory there, or null with an error set. torch refuses sparse, nested and
// quantized tensors, and in older releases some dtypes.
nb::object describe(nb::handle object, nb::dlpack::dltensor& tensor) {
  if (torch.exchange != nullptr) {
    return torch.exchange->describe(object.ptr(), &tensor) == 0 ? nb::borrow(object) : nb::object();
  }
  nb::object capsule = nb::steal(PyObject_CallOneArg(torch.to_dlpack.ptr(), object.ptr()));
  const void* const managed =
      capsule.is_valid() ? PyCapsule_GetPointer(capsule.ptr(), "dltensor") : nullptr;
  if (managed == nullptr) return {};
  tensor = *static_cast<const nb::dlpack::dltensor*>(managed);
  return capsule;
}

bool is_true(PyObject* result) { return checked(result).is(Py_True); }

// The stride of an axis of one element means nothing.
bool is_row_major(const nb::dlpack::dltensor& tensor) {
  std::int64_t step = 1;
  for (int axis = tensor.ndim - 1; axis >= 0 && tensor.strides != nullptr; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != step) return false;
    step *= tensor.shape[axis];
  }
  return true;
}

}  // namespace

std::optional<HeldTensor> hold_torch(nb::handle object) {
  if (!object.type().is(torch.tensor_type) ||
      is_true(PyObject_CallMethodNoArgs(object.ptr(), torch.is_neg.ptr()))) {
    return std::nullopt;
  }
  nb::dlpack::dltensor tensor;
  nb::object owner = describe(object, tensor);
  if (!owner.is_valid()) {
    if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0) throw nb::python_error();
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = from_dlpack_type(tensor.dtype);
  if (!dtype || tensor.device.device_type != nb::device::cpu::value || tensor.data == nullptr ||
      !is_row_major(tensor)) {
    return std::nullopt;
  }
  const auto code = static_cast<DlpackCode>(tensor.dtype.code);
  if (code != DlpackCode::Int && code != DlpackCode::UInt &&
      is_true(PyObject_GetAttr(object.ptr(), torch.requires_grad.ptr()))) {
    return std::nullopt;
  }
  // torch describes its integers of fewer bits as those of eight.
  if ((*dtype == DType::uint8 || *dtype == DType::int8) &&
      !nb::getattr(object, torch.dtype).is(torch.byte_dtypes[*dtype == DType::int8 ? 1 : 0])) {
    return std::nullopt;
  }
  const TensorSpec spec{*dtype, Shape({tensor.shape, static_cast<std::size_t>(tensor.ndim)})};
  if (code == DlpackCode::Complex &&
      is_true(PyObject_CallMethodNoArgs(object.ptr(), torch.is_conj.ptr()))) {
    return std::nullopt;
  }
  const detail::Bytes bytes(static_cast<const std::byte*>(tensor.data) + tensor.byte_offset,
                            size_bytes(spec));
  return HeldTensor{{detail::Checked{}, spec.dtype, spec.shape, bytes}, std::move(owner), true};
}

bool has_usual_strides(nb::handle tensor, const Shape& shape) {
  if (std::ranges::all_of(shape, [](std::int64_t dim) { return dim > 1; })) return true;
  const nb::object strides = tensor.attr("stride")();  // DLPack's may have been tidied.
  std::int64_t step = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; step *= shape[axis]) {
    if (shape[axis] == 0 || nb::cast<std::int64_t>(strides[axis]) != step) return false;
  }
  return true;
}

const void* viewed_tensor(nb::handle tensor) {
  const nb::object base = nb::getattr(tensor, torch.base);
  return base.is_none() ? nullptr : base.ptr();
}

std::optional<nb::object> torch_view(DType dtype, nb::handle array) {
  if (!torch.from_numpy.is_valid() || !numpy_has(dtype)) return std::nullopt;
  return checked(PyObject_CallOneArg(torch.from_numpy.ptr(), array.ptr()));
}

void bind_torch(nb::module_& module) {
  module.def("use_torch", &use_torch, "module"_a, "to_dlpack"_a);
}

}  // namespace ringfeed::python
