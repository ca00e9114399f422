#include "arrays.hpp"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <numpy/arrayobject.h>

#include <algorithm>
#include <array>

#include "dlpack_types.hpp"

namespace ringfeed::python {
namespace {

static_assert(std::is_same_v<npy_intp, std::int64_t>);

constexpr std::array<std::pair<DType, int>, 16> numpy_types{{
    {DType::float32, NPY_FLOAT32},
    {DType::int64, NPY_LONG},
    {DType::uint8, NPY_UINT8},
    {DType::float64, NPY_FLOAT64},
    {DType::int32, NPY_INT32},
    {DType::boolean, NPY_BOOL},
    {DType::float16, NPY_FLOAT16},
    {DType::int8, NPY_INT8},
    {DType::int16, NPY_INT16},
    {DType::uint16, NPY_UINT16},
    {DType::uint32, NPY_UINT32},
    {DType::uint64, NPY_ULONG},
    {DType::complex64, NPY_COMPLEX64},
    {DType::complex128, NPY_COMPLEX128},
    {DType::int64, NPY_LONGLONG},
    {DType::uint64, NPY_ULONGLONG},
}};

int numpy_type(DType dtype) {
  const auto* found = std::ranges::find(numpy_types, dtype, &std::pair<DType, int>::first);
  return found != numpy_types.end() ? found->second : NPY_NOTYPE;
}

// Never released: they last as long as torch does.
struct {
  nb::handle tensor_type;
  nb::handle to_dlpack;
  nb::handle from_numpy;
  nb::handle requires_grad;
  nb::handle is_neg;
  nb::handle is_conj;
} torch;

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

detail::Bytes bytes_of(PyArrayObject* array) {
  return {static_cast<const std::byte*>(PyArray_DATA(array)),
          static_cast<std::size_t>(PyArray_NBYTES(array))};
}

bool is_true(PyObject* result) { return checked(result).is(Py_True); }

// Of an array that is dense; the stride of an axis of one element means nothing.
bool is_row_major(const nb::dlpack::dltensor& tensor) {
  std::int64_t step = 1;
  for (int axis = tensor.ndim - 1; axis >= 0 && tensor.strides != nullptr; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != step) return false;
    step *= tensor.shape[axis];
  }
  return true;
}

HeldTensor make_raw(std::string_view dtype, const std::vector<std::int64_t>& dims,
                    nb::object array) {
  if (!PyArray_Check(array.ptr()) || !PyArray_IS_C_CONTIGUOUS(as_array(array))) {
    throw nb::type_error("the bytes of a tensor must be a contiguous NumPy array");
  }
  return {{parse_dtype(dtype), Shape(dims), bytes_of(as_array(array))}, std::move(array)};
}

// For what np.from_dlpack() refuses, like bfloat16: the elements as unsigned integers, and their
// dtype.
nb::tuple import_dlpack(const nb::ndarray<nb::ro, nb::device::cpu>& source) {
  const std::optional<DType> dtype = from_dlpack_type(source.dtype());
  if (!dtype) throw nb::type_error("the wire format has no such dtype");
  const nb::dlpack::dtype bits{static_cast<std::uint8_t>(nb::dlpack::dtype_code::UInt),
                               source.dtype().bits, 1};
  const std::vector<std::size_t> dims(source.shape_ptr(), source.shape_ptr() + source.ndim());
  const nb::ndarray<nb::numpy, nb::ro> result(source.data(), dims.size(), dims.data(),
                                              nb::cast(source, nb::rv_policy::reference),
                                              source.stride_ptr(), bits);
  return nb::make_tuple(nb::cast(result, nb::rv_policy::reference), dtype_name(*dtype));
}

}  // namespace

std::optional<HeldTensor> hold_numpy(nb::handle object) {
  if (!PyArray_CheckExact(object.ptr())) return std::nullopt;
  PyArrayObject* const array = as_array(object);
  const auto* found =
      std::ranges::find(numpy_types, PyArray_TYPE(array), &std::pair<DType, int>::second);
  if (found == numpy_types.end() || !PyArray_IS_C_CONTIGUOUS(array) ||
      PyArray_ISBYTESWAPPED(array)) {
    return std::nullopt;
  }
  const Shape shape({PyArray_DIMS(array), static_cast<std::size_t>(PyArray_NDIM(array))});
  return HeldTensor{{detail::Checked{}, found->first, shape, bytes_of(array)}, nb::borrow(object)};
}

std::optional<HeldTensor> hold_torch(nb::handle object) {
  if (!object.type().is(torch.tensor_type) ||
      is_true(PyObject_GetAttr(object.ptr(), torch.requires_grad.ptr())) ||
      is_true(PyObject_CallMethodNoArgs(object.ptr(), torch.is_neg.ptr())) ||
      is_true(PyObject_CallMethodNoArgs(object.ptr(), torch.is_conj.ptr()))) {
    return std::nullopt;
  }
  // It refuses sparse, nested and quantized tensors, and in older releases some dtypes.
  nb::object capsule = nb::steal(PyObject_CallOneArg(torch.to_dlpack.ptr(), object.ptr()));
  const auto* const tensor = static_cast<const nb::dlpack::dltensor*>(
      capsule.is_valid() ? PyCapsule_GetPointer(capsule.ptr(), "dltensor") : nullptr);
  if (tensor == nullptr) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = from_dlpack_type(tensor->dtype);
  if (!dtype || tensor->device.device_type != nb::device::cpu::value || tensor->data == nullptr ||
      !is_row_major(*tensor)) {
    return std::nullopt;
  }
  const TensorSpec spec{*dtype, Shape({tensor->shape, static_cast<std::size_t>(tensor->ndim)})};
  const detail::Bytes bytes(static_cast<const std::byte*>(tensor->data) + tensor->byte_offset,
                            size_bytes(spec));
  return HeldTensor{{detail::Checked{}, spec.dtype, spec.shape, bytes}, std::move(capsule)};
}

std::optional<HeldTensor> hold_raw(nb::handle object) {
  if (!nb::isinstance<HeldTensor>(object)) return std::nullopt;
  return nb::cast<const HeldTensor&>(object);
}

bool numpy_has(DType dtype) { return numpy_type(dtype) != NPY_NOTYPE; }

nb::object numpy_view(DType dtype, std::span<const std::int64_t> dims, const void* data,
                      nb::handle owner, bool writable) {
  if (data == nullptr) return numpy_empty(dtype, dims);
  nb::object array = checked(PyArray_New(
      &PyArray_Type, static_cast<int>(dims.size()), dims.data(), numpy_type(dtype), nullptr,
      const_cast<void*>(data), 0, writable ? NPY_ARRAY_CARRAY : NPY_ARRAY_CARRAY_RO, nullptr));
  if (PyArray_SetBaseObject(as_array(array), owner.inc_ref().ptr()) != 0) throw nb::python_error();
  return array;
}

nb::object numpy_empty(DType dtype, std::span<const std::int64_t> dims) {
  return checked(PyArray_SimpleNew(static_cast<int>(dims.size()), dims.data(), numpy_type(dtype)));
}

std::byte* numpy_data(nb::handle array) {
  return static_cast<std::byte*>(PyArray_DATA(as_array(array)));
}

nb::handle seal(nb::handle view) {
  // NumPy makes the base of every view, however derived, the first array of the chain.
  const nb::handle first = PyArray_Check(view.ptr()) ? PyArray_BASE(as_array(view)) : nullptr;
  if (!first.is_valid() || !PyArray_Check(first.ptr()) || Py_REFCNT(first.ptr()) != 1) return {};
  PyArray_CLEARFLAGS(as_array(view), NPY_ARRAY_WRITEABLE);
  PyArray_CLEARFLAGS(as_array(first), NPY_ARRAY_WRITEABLE);
  return PyArray_BASE(as_array(first));
}

std::optional<nb::object> torch_view(DType dtype, nb::handle array) {
  if (!torch.from_numpy.is_valid() || !numpy_has(dtype)) return std::nullopt;
  return checked(PyObject_CallOneArg(torch.from_numpy.ptr(), array.ptr()));
}

nb::object to_tuple(std::span<const std::int64_t> dims) {
  nb::list result;
  for (const std::int64_t dim : dims) result.append(dim);
  return nb::tuple(result);
}

void bind_arrays(nb::module_& module) {
  if (_import_array() < 0) throw nb::python_error();

  nb::class_<HeldTensor>(module, "RawTensor")
      .def(
          "__init__",
          [](HeldTensor* self, std::string_view dtype, const std::vector<std::int64_t>& shape,
             nb::object data) { new (self) HeldTensor(make_raw(dtype, shape, std::move(data))); },
          "dtype"_a, "shape"_a, "data"_a);
  module.def("import_dlpack", &import_dlpack, "source"_a);
  module.def(
      "use_torch",
      [](nb::object tensor_type, nb::object to_dlpack, nb::object from_numpy) {
        torch = {tensor_type.release(),
                 to_dlpack.release(),
                 from_numpy.release(),
                 PyUnicode_InternFromString("requires_grad"),
                 PyUnicode_InternFromString("is_neg"),
                 PyUnicode_InternFromString("is_conj")};
      },
      "tensor_type"_a, "to_dlpack"_a, "from_numpy"_a);
}

}  // namespace ringfeed::python
