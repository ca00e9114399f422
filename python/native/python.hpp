// What every file of the module needs.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <string_view>

#include "bytes.hpp"
#include "fail.hpp"
#include "scope_exit.hpp"

namespace ringfeed::python {

namespace nb = nanobind;
using namespace nb::literals;
using detail::fail;

/// Owns the result of a call to the C API, or throws its error.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Bytes that are not UTF-8 become escapes, so that no message or name fails to convert.
inline nb::object to_str(std::string_view text) {
  return checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

/// Whether malloc has been told to keep what is freed, as in a loader's worker.
inline std::atomic<bool> keeps_freed_memory{false};

/// Gives the classes that are bound so far what they would have had from the GIL, if there is none.
void lock_methods(nb::module_& module);

void bind_arrays(nb::module_& module);
void bind_codec(nb::module_& module);
void bind_collate(nb::module_& module);
void bind_dataflow(nb::module_& module);
void bind_device_tensor(nb::module_& module);
void bind_disk_table(nb::module_& module);
void bind_diversion(nb::module_& module);
void bind_errors();
void bind_file_trace(nb::module_& module);
void bind_fingerprint(nb::module_& module);
void bind_items(nb::module_& module);
void bind_lookup(nb::module_& module);
void bind_meter(nb::module_& module);
void bind_outfeed(nb::module_& module);
void bind_pixels(nb::module_& module);
void bind_plain_batches(nb::module_& module);
void bind_profile(nb::module_& module);
void bind_queue(nb::module_& module);
void bind_read_only(nb::module_& module);
void bind_receiver(nb::module_& module);
void bind_sender(nb::module_& module);
void bind_steps(nb::module_& module);
void bind_subscriber(nb::module_& module);
void bind_survey(nb::module_& module);
void bind_table(nb::module_& module);
void bind_torch(nb::module_& module);
void bind_tray(nb::module_& module);
void bind_uploading(nb::module_& module);
void bind_workers(nb::module_& module);

}  // namespace ringfeed::python
