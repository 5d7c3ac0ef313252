// Exports and imports DLPack capsules, by which libraries share tensors without copying. This is
// C++ because a deleter may be called from any thread, without the GIL, and while an exception is
// being raised.
#include "cpu/dlpack.h"

#include <cstdint>
#include <new>
#include <vector>

namespace {

// These three follow DLPack's ABI.
struct DLTensor {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Unversioned {
  static constexpr const char *kName = "dltensor", *kUsedName = "used_dltensor";
  DLTensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsedName = "used_dltensor_versioned";
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  DLTensor tensor;
};

constexpr uint64_t kReadOnly = 1, kCopied = 2;

template <class Managed>
struct Exported {
  Managed managed;
  PyObject* owner;
  std::vector<int64_t> layout;  // the shape, then the strides
};

template <class Managed>
void delete_exported(Managed* managed) {
  auto* exported = static_cast<Exported<Managed>*>(managed->context);
  if (Py_IsInitialized()) {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(exported->owner);
    PyGILState_Release(state);
  }
  delete exported;
}

// Frees a capsule's tensor if no one took it. A consumer renames the capsule that it takes, and
// later calls the deleter itself.
template <class Managed>
void destroy_capsule(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, Managed::kName)) return;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (managed->deleter) managed->deleter(managed);
  PyErr_Restore(type, value, traceback);
}

template <class Managed>
PyObject* new_capsule(Managed managed, const DLTensor& tensor, PyObject* owner, PyObject* layout) {
  std::vector<int64_t> numbers(PyTuple_Size(layout));
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = PyLong_AsLongLong(PyTuple_GetItem(layout, i));
  }
  if (PyErr_Occurred()) return nullptr;
  auto* exported = new Exported<Managed>{managed, Py_NewRef(owner), std::move(numbers)};
  Managed& result = exported->managed;
  result.context = exported;
  result.deleter = delete_exported<Managed>;
  result.tensor = tensor;
  result.tensor.ndim = exported->layout.size() / 2;
  result.tensor.shape = exported->layout.data();
  result.tensor.strides = result.tensor.shape + result.tensor.ndim;
  PyObject* capsule = PyCapsule_New(&result, Managed::kName, destroy_capsule<Managed>);
  if (!capsule) delete_exported(&result);
  return capsule;
}

PyObject* tuple_of(const int64_t* numbers, int count) {
  PyObject* tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; ++i) {
    PyTuple_SetItem(tuple, i, PyLong_FromLongLong(numbers[i]));
  }
  return tuple;
}

// Ownership moves to a capsule of our own, which no other consumer ever sees.
template <class Managed>
PyObject* take(PyObject* capsule, Managed* managed, bool read_only) {
  PyObject* owner = PyCapsule_New(managed, Managed::kName, destroy_capsule<Managed>);
  if (!owner) return nullptr;
  PyCapsule_SetName(capsule, Managed::kUsedName);
  const DLTensor& t = managed->tensor;
  PyObject* strides = t.strides ? tuple_of(t.strides, t.ndim) : Py_NewRef(Py_None);
  const unsigned long long address = uintptr_t(t.data) + t.byte_offset;
  return Py_BuildValue("NK(ii)(iii)NNi", owner, address, t.device_type, t.device_id, t.code, t.bits,
                       t.lanes, tuple_of(t.shape, t.ndim), strides, read_only);
}

}  // namespace

PyObject* export_dlpack(PyObject*, PyObject* args) {
  PyObject *owner, *layout;
  unsigned long long address;
  int versioned, copied;
  DLTensor t{};
  if (!PyArg_ParseTuple(args, "OK(ii)(bbH)O!pp", &owner, &address, &t.device_type, &t.device_id,
                        &t.code, &t.bits, &t.lanes, &PyTuple_Type, &layout, &versioned, &copied)) {
    return nullptr;
  }
  t.data = reinterpret_cast<void*>(address);
  try {
    if (!versioned) return new_capsule(Unversioned{}, t, owner, layout);
    return new_capsule(Versioned{1, 0, nullptr, nullptr, copied ? kCopied : 0}, t, owner, layout);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyObject* import_dlpack(PyObject*, PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, Unversioned::kName)) {
    void* managed = PyCapsule_GetPointer(capsule, Unversioned::kName);
    return take(capsule, static_cast<Unversioned*>(managed), false);
  }
  if (!PyCapsule_IsValid(capsule, Versioned::kName)) {
    return PyErr_Format(PyExc_BufferError, "from_dlpack: expected a capsule that is not used yet");
  }
  auto* managed = static_cast<Versioned*>(PyCapsule_GetPointer(capsule, Versioned::kName));
  if (managed->major != 1) {
    return PyErr_Format(PyExc_BufferError, "from_dlpack: expected DLPack 1, got %u",
                        managed->major);
  }
  return take(capsule, managed, managed->flags & kReadOnly);
}
