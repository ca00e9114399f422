// The dicts and lists of shared items: subclasses, from ringfeed._tables.read_only, that refuse
// writes.
#pragma once

#include "python.hpp"

namespace ringfeed::python {

// Never released. Null until Python code has given them.
inline PyTypeObject* read_only_dict = nullptr;
inline PyTypeObject* read_only_list = nullptr;

/// Whether it is a dict, or stands for one, and is of no class of the user's.
inline bool is_plain_dict(PyObject* object) {
  return PyDict_CheckExact(object) || Py_IS_TYPE(object, read_only_dict);
}

inline bool is_plain_list(PyObject* object) {
  return PyList_CheckExact(object) || Py_IS_TYPE(object, read_only_list);
}

}  // namespace ringfeed::python
