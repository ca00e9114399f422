#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "value_builder.hpp"

namespace ringfeed::python {
namespace {

nb::bytes to_bytes(const std::vector<std::byte>& bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

nb::bytes encode_value(nb::handle value, nb::handle reducer, std::string_view name, bool aligned) {
  Packer packer;
  packer.pack(value, reducer);
  return to_bytes(encode(packer.view(name), aligned ? Layout::aligned : Layout::packed));
}

// `data` is an array of bytes that no one else has.
nb::tuple decode_message(nb::handle data, nb::handle restorer) {
  const Message message = decode(hold_numpy(data).value().view.bytes());
  std::vector<HeldTensor> tensors;
  tensors.reserve(message.tensors.size());
  for (const TensorView& tensor : message.tensors) tensors.push_back({tensor, nb::borrow(data)});

  ValueBuilder builder(restorer, true);
  constexpr std::array kinds{"tensors", "end", "abnormal"};
  const nb::object arrays = builder.unpack(tensors, std::nullopt);
  return nb::make_tuple(kinds[static_cast<std::size_t>(message.kind)], arrays,
                        message.structure ? builder.unpack(tensors, message.structure) : arrays,
                        to_str(message.name), to_str(message.reason));
}

nb::bytes pack_byte_strings(const std::vector<nb::bytes>& strings) {
  std::vector<std::string_view> views;
  views.reserve(strings.size());
  for (const nb::bytes& each : strings) views.emplace_back(each.c_str(), each.size());
  return to_bytes(pack_strings(views));
}

}  // namespace

void bind_codec(nb::module_& module) {
  module.def("encode", &encode_value, "value"_a.none(), "reducer"_a, "name"_a, "aligned"_a);
  module.def("decode", &decode_message, "data"_a, "restorer"_a);
  module.def("pack_strings", &pack_byte_strings, "strings"_a);
}

}  // namespace ringfeed::python
