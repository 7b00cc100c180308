// A pybind11 function that publishes its parameters' names.
#include <c10/core/TensorImpl.h>
#include <pybind11/pybind11.h>

static void check(pybind11::object weight, pybind11::object tokens) {
  auto* impl = reinterpret_cast<c10::TensorImpl*>(tokens.attr("_cdata").cast<size_t>());
  TORCH_CHECK(impl->dim() == 4, "tokens must have 4 dimensions");
}

PYBIND11_MODULE(bound, module) { module.def("check", check, pybind11::arg("weight"), pybind11::arg("tokens")); }
