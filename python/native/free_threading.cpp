// Python without a GIL. Our classes rely on it for one thing: that no two threads run an object's
// methods at once, but where one lets go of it. A critical section on the object promises the same,
// and is let go and taken back at the same places. So each method is put in one, and "under the
// GIL" in this folder means under that.
#include <unordered_map>

#include "python.hpp"

namespace ringfeed::python {

#ifdef Py_GIL_DISABLED

namespace {

// Written only during the import, and never destroyed, as daemon threads may still call.
auto& unlocked_calls = *new std::unordered_map<PyObject*, vectorcallfunc>();

PyObject* locked_call(PyObject* method, PyObject* const* arguments, std::size_t count,
                      PyObject* keywords) {
  const vectorcallfunc call = unlocked_calls.find(method)->second;
  if (PyVectorcall_NARGS(count) == 0) return call(method, arguments, count, keywords);
  const nb::ft_object_guard section(arguments[0]);
  return call(method, arguments, count, keywords);
}

// In place, so that it keeps its name, signature and docstring.
void lock_method(nb::handle method) {
  const PyTypeObject& type = *Py_TYPE(method.ptr());
  if (std::string_view(type.tp_name) != "nanobind.nb_method") return;
  auto& call = *reinterpret_cast<vectorcallfunc*>(reinterpret_cast<char*>(method.ptr()) +
                                                  type.tp_vectorcall_offset);
  if (unlocked_calls.emplace(method.ptr(), call).second) call = locked_call;
}

}  // namespace

void lock_methods(nb::module_& module) {
  for (const nb::handle each : module.attr("__dict__").attr("values")()) {
    if (!each.is_type()) continue;
    for (const nb::handle member : each.attr("__dict__").attr("values")()) {
      lock_method(member);
      for (const char* part : {"fget", "fset"}) lock_method(nb::getattr(member, part, nb::none()));
    }
  }
}

#else

void lock_methods(nb::module_& /*module*/) {}

#endif

}  // namespace ringfeed::python
