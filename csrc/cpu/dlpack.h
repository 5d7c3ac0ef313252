// The extension's functions for DLPack capsules. See _native.pyi.
#pragma once
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

PyObject* export_dlpack(PyObject*, PyObject* args);
PyObject* import_dlpack(PyObject*, PyObject* capsule);
