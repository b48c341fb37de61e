// Large enough to be cut among threads, along either side.
!a = tensor<150x70xf32>
!b = tensor<90x70xf32>
func.func @tiles(%a: !a, %b: !b) attributes {steps = 3, most_scratch = 0} {
  %tall = neb.matmul %a, %b {transpose_rhs} : (!a, !b) -> tensor<150x90xf32>
  %wide = neb.matmul %b, %a {transpose_rhs} : (!b, !a) -> tensor<90x150xf32>
  %gram = neb.matmul %a, %a {transpose_lhs} : (!a, !a) -> tensor<70x70xf32>
  return
}

// The product lands in the result's memory, and the bias and GELU follow in place.
!y = tensor<2x5x33xf32>
func.func @linear(%x: tensor<2x5x7xf32>, %w: tensor<33x7xf32>, %bias: tensor<1x1x33xf32>)
    attributes {steps = 2, most_scratch = 0} {
  %t = neb.transpose %w {permutation = array<i64: 1, 0>} : (tensor<33x7xf32>) -> tensor<7x33xf32>
  %product = neb.matmul %x, %t : (tensor<2x5x7xf32>, tensor<7x33xf32>) -> !y
  %wide = neb.broadcast %bias : (tensor<1x1x33xf32>) -> !y
  %sum = neb.binary add %product, %wide : !y
  %y = neb.gelu %sum : !y
  return
}

!out = tensor<150x90xf32>
func.func @sum_of_products(%a: !a, %b: !b, %c: tensor<150x8xf32>, %d: tensor<8x90xf32>)
    attributes {steps = 2, most_scratch = 0} {
  %0 = neb.matmul %a, %b {transpose_rhs} : (!a, !b) -> !out
  %1 = neb.matmul %c, %d : (tensor<150x8xf32>, tensor<8x90xf32>) -> !out
  %2 = neb.matmul %a, %b {transpose_rhs} : (!a, !b) -> !out
  %3 = neb.binary add %0, %1 : !out
  %4 = neb.binary add %3, %2 : !out
  return
}

!batch = tensor<2x3x4x5xf32>
func.func @batched(%a: !batch, %b: tensor<2x1x4x5xf32>, %shared: tensor<6x4xf32>) {
  %repeated = neb.broadcast %b : (tensor<2x1x4x5xf32>) -> !batch
  %0 = neb.matmul %a, %repeated {transpose_rhs} : (!batch, !batch) -> tensor<2x3x4x4xf32>
  %1 = neb.transpose %0 {permutation = array<i64: 3, 1, 0, 2>}
      : (tensor<2x3x4x4xf32>) -> tensor<4x3x2x4xf32>
  %2 = neb.matmul %a, %shared {transpose_lhs, transpose_rhs}
      : (!batch, tensor<6x4xf32>) -> tensor<2x3x5x6xf32>
  return
}

!column = tensor<9x1xf32>
func.func @vectors(%a: !column, %b: !column) {
  %outer = neb.matmul %a, %b {transpose_rhs} : (!column, !column) -> tensor<9x9xf32>
  %inner = neb.matmul %a, %b {transpose_lhs} : (!column, !column) -> tensor<1x1xf32>
  %ones = neb.constant dense<1.0> : tensor<4x9xf32>
  %sums = neb.matmul %ones, %a : (tensor<4x9xf32>, !column) -> tensor<4x1xf32>
  return
}
