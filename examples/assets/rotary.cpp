// A 2-D rotary embedding, in place: half of each head turns with a token's row, and half with its column.
// It includes no more of torch than the tensor's own header, so that it builds in seconds.
#include <Python.h>
#include <c10/core/TensorImpl.h>

#include <cmath>

static c10::TensorImpl* unpack(PyObject* tensor) {
  PyObject* address = PyObject_GetAttrString(tensor, "_cdata");
  void* impl = address ? PyLong_AsVoidPtr(address) : nullptr;
  Py_XDECREF(address);
  return static_cast<c10::TensorImpl*>(impl);
}

#define REQUIRE(condition, message) \
  if (!(condition)) return PyErr_Format(PyExc_RuntimeError, message)

static PyObject* rope_2d(PyObject*, PyObject* args) {
  PyObject *first, *second;
  double direction = 1;
  if (!PyArg_ParseTuple(args, "OO|d", &first, &second, &direction)) return nullptr;
  c10::TensorImpl *tokens = unpack(first), *positions = tokens ? unpack(second) : nullptr;
  if (!positions) return nullptr;
  REQUIRE(tokens->dim() == 4, "tokens must have 4 dimensions");
  REQUIRE(positions->dim() == 3, "positions must have 3 dimensions");
  REQUIRE(tokens->is_contiguous() && positions->is_contiguous(), "the inputs must be contiguous");
  const int64_t count = tokens->size(0) * tokens->size(1), heads = tokens->size(2), quarter = tokens->size(3) / 4;
  REQUIRE(positions->numel() == 2 * count, "tokens and positions differ in size");
  REQUIRE(tokens->size(3) % 4 == 0, "the last dimension of tokens must be a multiple of 4");
  REQUIRE(tokens->dtype() == c10::kFloat && positions->dtype() == c10::kLong, "the dtypes must be float32 and int64");
  REQUIRE(tokens->is_cpu() && !tokens->is_python_dispatch(), "tokens must be a plain CPU tensor");

  float* x = static_cast<float*>(tokens->mutable_data());
  const int64_t* where = static_cast<const int64_t*>(positions->data());
  for (int64_t half = 0; half < count * heads * 2; ++half, x += 2 * quarter) {
    for (int64_t i = 0; i < quarter; ++i) {
      const double angle = direction * where[half / (2 * heads) * 2 + half % 2] / std::pow(100.0, double(i) / quarter);
      const float u = x[i], v = x[i + quarter];
      x[i] = u * std::cos(angle) - v * std::sin(angle);
      x[i + quarter] = v * std::cos(angle) + u * std::sin(angle);
    }
  }
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"rope_2d", rope_2d, METH_VARARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "rotary", nullptr, 0, methods};

PyMODINIT_FUNC PyInit_rotary() { return PyModuleDef_Init(&definition); }
