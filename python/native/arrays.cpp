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

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

detail::Bytes bytes_of(PyArrayObject* array) {
  return {static_cast<const std::byte*>(PyArray_DATA(array)),
          static_cast<std::size_t>(PyArray_NBYTES(array))};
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
      PyArray_ISBYTESWAPPED(array) || PyDataType_METADATA(PyArray_DESCR(array)) != nullptr) {
    return std::nullopt;
  }
  const Shape shape({PyArray_DIMS(array), static_cast<std::size_t>(PyArray_NDIM(array))});
  return HeldTensor{{detail::Checked{}, found->first, shape, bytes_of(array)}, nb::borrow(object)};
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

nb::handle sole_views_owner(nb::handle view) {
  // NumPy makes the base of every view, however derived, the first array of the chain.
  const nb::handle first = PyArray_Check(view.ptr()) ? PyArray_BASE(as_array(view)) : nullptr;
  if (!first.is_valid() || !PyArray_Check(first.ptr()) || Py_REFCNT(first.ptr()) != 1) return {};
  return PyArray_BASE(as_array(first));
}

void make_read_only(nb::handle view) {
  PyArray_CLEARFLAGS(as_array(view), NPY_ARRAY_WRITEABLE);
  PyArray_CLEARFLAGS(as_array(PyArray_BASE(as_array(view))), NPY_ARRAY_WRITEABLE);
}

Shape with_rows(const Shape& shape, std::size_t rows) {
  Shape result;
  std::int64_t* const dims = result.resize(shape.size() + 1);
  dims[0] = static_cast<std::int64_t>(rows);
  std::ranges::copy(shape, dims + 1);
  return result;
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
          "dtype"_a, "shape"_a, "data"_a)
      .def_prop_ro("data", [](const HeldTensor& held) { return held.owner; });
  module.def("import_dlpack", &import_dlpack, "source"_a);
}

}  // namespace ringfeed::python
