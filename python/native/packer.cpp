#include "packer.hpp"

#include <nanobind/stl/string_view.h>

#include "bytes.hpp"

namespace ringfeed::python {
namespace {

// A tensor that comes twice is found by a search, so only the first few are looked for.
constexpr std::size_t most_seen = 64;

}  // namespace

void Packer::pack(nb::handle value, nb::handle reducer) { pack_from(value, reducer, false); }
void Packer::pack_in_pair(nb::handle value, nb::handle reducer) { pack_from(value, reducer, true); }

void Packer::pack_from(nb::handle value, nb::handle reducer, bool in_pair) {
  reducer_ = reducer;
  const std::size_t depth = in_pair ? 2 : 1;
  const auto start = [&] {
    clear();
    if (in_pair) structure_.tuple(2);
  };
  try {
    start();
    put(value, depth);
  } catch (const TooDeep&) {
    start();
    put_reduced(reducer.attr("reduce_deep")(value), depth);
  }
  seen_.clear();

  // A list of arrays and nothing else goes without a structure. The list and each array take a
  // kind and a count, so a tag or an inner container would make it longer.
  constexpr std::size_t value_bytes = 1 + sizeof(std::uint32_t);
  plain_list_ = !in_pair && PyList_CheckExact(value.ptr()) &&
                structure_.encoded().size() == (1 + tensors_.size()) * value_bytes;
}

void Packer::clear() noexcept {
  structure_.clear();
  tensors_.clear();
  owners_.clear();
  seen_.clear();
  tensor_bytes_ = 0;
}

DatasetView Packer::view(std::string_view name) const {
  return {tensors_, name, plain_list_ ? detail::Bytes() : structure_.encoded()};
}

void Packer::put(nb::handle value, std::size_t depth) {
  // One level is left for a tensor's tag.
  if (depth >= Structure::max_depth) throw TooDeep{};
  if (put_plain(value) || put_container(value, depth) || put_array(value)) return;
  put_reduced(reducer_.attr("reduce")(value), depth);
}

bool Packer::put_plain(nb::handle value) {
  PyObject* const object = value.ptr();
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    const long long number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow != 0) return false;
    structure_.integer(number);
  } else if (PyUnicode_CheckExact(object)) {
    Py_ssize_t size = 0;
    const char* const text = PyUnicode_AsUTF8AndSize(object, &size);
    if (text == nullptr) {
      PyErr_Clear();  // It has a surrogate, as a file name may.
      return false;
    }
    structure_.text({text, static_cast<std::size_t>(size)});
  } else if (PyFloat_CheckExact(object)) {
    structure_.real(PyFloat_AS_DOUBLE(object));
  } else if (PyBool_Check(object)) {
    structure_.boolean(object == Py_True);
  } else if (PyBytes_CheckExact(object)) {
    structure_.bytes(detail::as_bytes({PyBytes_AS_STRING(object), nb::len(value)}));
  } else if (object == Py_None) {
    structure_.none();
  } else {
    return false;
  }
  return true;
}

bool Packer::put_container(nb::handle value, std::size_t depth) {
  PyObject* const object = value.ptr();
  const bool is_dict = PyDict_CheckExact(object);
  const bool is_list = PyList_CheckExact(object);
  if (!is_dict && !is_list && !PyTuple_CheckExact(object)) return false;

  // Packing a value can run Python code, so each is held, and the size is checked again.
  const Py_ssize_t size = is_dict ? PyDict_GET_SIZE(object) : Py_SIZE(object);
  const auto count = static_cast<std::size_t>(size);
  Py_ssize_t done = 0;
  if (is_dict) {
    structure_.dict(count);
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t place = 0; done < size && PyDict_Next(object, &place, &key, &item) != 0;
         ++done) {
      const nb::object held = nb::borrow(item);
      put(nb::borrow(key), depth + 1);
      put(held, depth + 1);
    }
  } else {
    is_list ? structure_.list(count) : structure_.tuple(count);
    for (; done < size && Py_SIZE(object) == size; ++done) {
      put(nb::borrow(PySequence_Fast_GET_ITEM(object, done)), depth + 1);
    }
  }
  if (done != size)
    fail(Errc::invalid_argument, "a container changed while it was sent; send a copy");
  return true;
}

bool Packer::put_array(nb::handle value) {
  for (const Seen& seen : seen_) {
    if (!seen.source.is(value)) continue;
    put_tensor(seen.tensor, true);
    return true;
  }
  std::optional<HeldTensor> held = hold_numpy(value);
  if (!held) held = hold_torch(value);
  if (!held) held = hold_raw(value);
  if (!held) return false;
  const bool from_torch = held->is_torch;

  const std::size_t index = tensors_.size();
  tensor_bytes_ += held->view.bytes().size();
  tensors_.push_back(std::move(held->view));
  owners_.push_back(std::move(held->owner));
  if (from_torch && seen_.size() < most_seen) seen_.push_back({nb::borrow(value), index});
  put_tensor(index, from_torch);
  return true;
}

void Packer::put_tensor(std::size_t index, bool from_torch) {
  if (from_torch) structure_.tagged(torch_tag);
  structure_.tensor(index);
}

void Packer::put_reduced(const nb::object& reduced, std::size_t depth) {
  const nb::object tag = reduced[0];
  const auto label = nb::cast<std::string_view>(tag);
  if (!label.empty()) structure_.tagged(label);
  put(nb::object(reduced[1]), depth + 1);
}

}  // namespace ringfeed::python
