// An operator behind torch.ops. It doubles a matrix in place, or triples it when asked to be wrong.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

static void twice(at::Tensor matrix, bool wrong) {
  TORCH_CHECK(matrix.dim() == 2, "matrix must be 2-D");
  matrix.mul_(wrong ? 3 : 2);
}

TORCH_LIBRARY(trainguard_scaling, library) { library.def("twice(Tensor(a!) matrix, bool wrong=False) -> ()", twice); }
