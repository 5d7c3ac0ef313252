// The Python extension module, `_native`. It allocates host storage, runs a plan's encoded steps
// without the GIL, and fills the parameter structs of CUDA launches. Its functions are documented
// in miniflow/runtime/_native.pyi.
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <structmember.h>

#include <new>
#include <vector>

#include "cpu/allocator.h"
#include "cpu/dlpack.h"
#include "cpu/pool.h"
#include "cpu/system.h"

namespace {

struct HostStorage {
  PyObject ob_base;
  Py_ssize_t address;
  Py_ssize_t nbytes;
  Py_ssize_t version;
};

PyTypeObject* storage_type;
PyObject *raise_out_of_memory, *raise_complaint;  // Python functions, which word the errors

PyObject* set_error_handlers(PyObject*, PyObject* args) {
  if (!PyArg_ParseTuple(args, "OO", &raise_out_of_memory, &raise_complaint)) return nullptr;
  Py_INCREF(raise_out_of_memory);
  Py_INCREF(raise_complaint);
  Py_RETURN_NONE;
}

PyObject* allocate(PyObject*, PyObject* argument) {
  const Py_ssize_t nbytes = PyLong_AsSsize_t(argument);
  if (nbytes == -1 && PyErr_Occurred()) return nullptr;
  auto* storage = reinterpret_cast<HostStorage*>(PyType_GenericAlloc(storage_type, 0));
  if (!storage) return nullptr;
  storage->nbytes = nbytes;
  storage->address = nbytes < 0 ? 0 : Py_ssize_t(allocator::allocate(nbytes));
  if (storage->address) return &storage->ob_base;
  Py_DECREF(&storage->ob_base);
  return PyObject_CallFunction(raise_out_of_memory, "n", nbytes);
}

void free_storage(PyObject* object) {
  auto* storage = reinterpret_cast<HostStorage*>(object);
  if (storage->address) allocator::release((void*)storage->address, storage->nbytes);
  PyObject_Free(object);
  Py_DECREF(reinterpret_cast<PyObject*>(storage_type));
}

// An encoded step is this header, then the parameter struct, then the patches. A patch is a pair
// (word, argument), which says to add that argument of the call to that word of the struct. This is
// how a cached plan gets its tensors' addresses.
struct StepHeader {
  void (*kernel)(const void*);
  i64 words;
  i64 patches;
};

constexpr i64 kMaxWords = 4096;

// Writes the step's finished struct to `params`, and returns the step after it.
const StepHeader* fill_params(const StepHeader* step, const i64* arguments, i64* params) {
  const i64* words = reinterpret_cast<const i64*>(step + 1);
  memcpy(params, words, step->words * sizeof(i64));
  const i64* patch = words + step->words;
  for (i64 i = 0; i < step->patches; ++i, patch += 2) params[patch[0]] += arguments[patch[1]];
  return reinterpret_cast<const StepHeader*>(patch);
}

// A call's encoded steps and its arguments as words. Argument -1 is the error word's address.
struct Call {
  const StepHeader *first = nullptr, *end = nullptr;
  i64* arguments = nullptr;

  bool parse(PyObject* const* args, Py_ssize_t count) {
    thread_local std::vector<i64> words;
    char* bytes;
    Py_ssize_t size;
    if (count < 1) return PyErr_BadArgument();
    if (PyBytes_AsStringAndSize(args[0], &bytes, &size) < 0) return false;
    first = reinterpret_cast<const StepHeader*>(bytes);
    end = reinterpret_cast<const StepHeader*>(bytes + size);
    words.resize(count);
    arguments = words.data() + 1;
    for (Py_ssize_t i = 1; i < count; ++i) {
      i64& word = arguments[i - 1];
      if (args[i] == Py_None) {
        word = 0;
      } else if (!PyLong_CheckExact(args[i]) && PyFloat_Check(args[i])) {
        word = bit_cast<i64>(PyFloat_AsDouble(args[i]));
      } else if ((word = PyLong_AsLongLong(args[i])) == -1 && PyErr_Occurred()) {
        return false;
      }
    }
    return true;
  }
};

PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Call call;
  if (!call.parse(args, count)) return nullptr;
  ErrorWord error{};
  call.arguments[-1] = i64(&error);
  bool out_of_memory = false;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    i64 params[kMaxWords];
    for (const StepHeader* step = call.first; step != call.end && !error.site;) {
      const auto kernel = step->kernel;
      step = fill_params(step, call.arguments, params);
      kernel(params);
    }
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  PyEval_RestoreThread(thread);
  if (out_of_memory) return PyErr_NoMemory();
  if (error.site) return PyObject_CallFunction(raise_complaint, "LL", error.site, error.value);
  Py_RETURN_NONE;
}

PyObject* pack(PyObject*, PyObject* const* args, Py_ssize_t count) {
  thread_local std::vector<i64> params(kMaxWords);
  thread_local void* kernel_arguments[1];
  Call call;
  if (!call.parse(args, count)) return nullptr;
  fill_params(call.first, call.arguments, params.data());
  kernel_arguments[0] = params.data();
  return PyLong_FromVoidPtr(kernel_arguments);
}

// Whether a list or dict holds exactly the objects in the tuple `expected`, compared by identity.
// For a dict, the tuple alternates keys and values.
bool holds(PyObject* container, PyObject* expected) {
  const Py_ssize_t count = PyTuple_Size(expected);
  if (PyList_Check(container)) {
    if (PyList_Size(container) != count) return false;
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (PyList_GetItem(container, i) != PyTuple_GetItem(expected, i)) return false;
    }
    return true;
  }
  if (!PyDict_Check(container) || 2 * PyDict_Size(container) != count) return false;
  PyObject *key, *value;
  for (Py_ssize_t i = 0, place = 0; i < count && PyDict_Next(container, &place, &key, &value);
       i += 2) {
    if (key != PyTuple_GetItem(expected, i) || value != PyTuple_GetItem(expected, i + 1))
      return false;
  }
  return true;
}

// Whether a dict still has the given entries, compared by identity. The list `expected` alternates
// keys and values, and the value `absent` stands for a key that must be missing.
bool has(PyObject* table, PyObject* expected, PyObject* absent) {
  for (Py_ssize_t i = 0, count = PyList_Size(expected); i + 1 < count; i += 2) {
    PyObject* value = PyDict_GetItemWithError(table, PyList_GetItem(expected, i));
    if ((value ? value : absent) != PyList_GetItem(expected, i + 1)) return false;
  }
  return !PyErr_Occurred();
}

// A graph's guards check thousands of containers at each call. In Python, that would take longer
// than a small training step.
PyObject* first_changed(PyObject*, PyObject* args) {
  PyObject *containers, *contents, *absent;
  Py_ssize_t at;
  if (!PyArg_ParseTuple(args, "O!O!On", &PyList_Type, &containers, &PyList_Type, &contents, &absent,
                        &at)) {
    return nullptr;
  }
  for (const Py_ssize_t count = PyList_Size(containers); at < count; ++at) {
    PyObject *container = PyList_GetItem(containers, at), *expected = PyList_GetItem(contents, at);
    if (!container || !expected) return nullptr;
    const bool is_same =
        PyList_Check(expected) ? has(container, expected, absent) : holds(container, expected);
    if (!is_same) return PyErr_Occurred() ? nullptr : PyLong_FromSsize_t(at);
  }
  Py_RETURN_NONE;
}

PyObject* symbol(PyObject*, PyObject* argument) {
  const char* name = PyUnicode_AsUTF8AndSize(argument, nullptr);
  if (!name) return nullptr;
  return PyLong_FromVoidPtr(os::own_symbol(name));
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  const char* lists[] = {"[s]", "[ss]", "[sss]"};
  return Py_BuildValue(lists[os::best_instruction_set()], "baseline", "avx2", "avx512");
}

PyObject* set_thread_count(PyObject*, PyObject* argument) {
  const long count = PyLong_AsLong(argument);
  if (count == -1 && PyErr_Occurred()) return nullptr;
  pool::set_thread_count(int(count));
  Py_RETURN_NONE;
}

PyObject* thread_count(PyObject*, PyObject*) { return PyLong_FromLong(pool::thread_count()); }
PyObject* live_bytes(PyObject*, PyObject*) { return PyLong_FromSize_t(allocator::live_bytes()); }

PyMethodDef methods[] = {
    {"set_error_handlers", set_error_handlers, METH_VARARGS, nullptr},
    {"allocate", allocate, METH_O, nullptr},
    {"run", PyCFunction(reinterpret_cast<void*>(run)), METH_FASTCALL, nullptr},
    {"pack", PyCFunction(reinterpret_cast<void*>(pack)), METH_FASTCALL, nullptr},
    {"first_changed", first_changed, METH_VARARGS, nullptr},
    {"symbol", symbol, METH_O, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"set_thread_count", set_thread_count, METH_O, nullptr},
    {"thread_count", thread_count, METH_NOARGS, nullptr},
    {"live_bytes", live_bytes, METH_NOARGS, nullptr},
    {"export_dlpack", export_dlpack, METH_VARARGS, nullptr},
    {"import_dlpack", import_dlpack, METH_O, nullptr},
    {},
};

PyMemberDef storage_members[] = {
    {"address", T_PYSSIZET, offsetof(HostStorage, address), READONLY, nullptr},
    {"nbytes", T_PYSSIZET, offsetof(HostStorage, nbytes), READONLY, nullptr},
    {"version", T_PYSSIZET, offsetof(HostStorage, version), 0, nullptr},
    {},
};

PyType_Slot storage_slots[] = {
    {Py_tp_dealloc, reinterpret_cast<void*>(free_storage)},
    {Py_tp_members, storage_members},
    {},
};

PyType_Spec storage_spec = {"miniflow.runtime._native.HostStorage", sizeof(HostStorage), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, storage_slots};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  storage_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&storage_spec));
  return storage_type ? PyModule_Create(&definition) : nullptr;
}
