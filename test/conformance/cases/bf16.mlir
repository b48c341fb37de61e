// Products of bf16 are exact in f32, so only the order of their sums may differ.
!a = tensor<150x130xbf16>
!b = tensor<90x130xbf16>
func.func @products(%a: !a, %b: !b) attributes {steps = 3, most_scratch = 0} {
  %tall = neb.matmul %a, %b {transpose_rhs} : (!a, !b) -> tensor<150x90xf32>
  %gram = neb.matmul %a, %a {transpose_lhs} : (!a, !a) -> tensor<130x130xf32>
  %c = neb.reshape %b : (!b) -> tensor<130x90xbf16>
  %plain = neb.matmul %a, %c : (!a, tensor<130x90xbf16>) -> tensor<150x90xf32>
  return
}

!l = tensor<3x5x7xbf16>
func.func @batches(%l: !l, %r: tensor<3x9x7xf32>) {
  %rounded = neb.convert %r : (tensor<3x9x7xf32>) -> tensor<3x9x7xbf16>
  %0 = neb.matmul %l, %rounded {transpose_rhs} : (!l, tensor<3x9x7xbf16>) -> tensor<3x5x9xf32>
  return
}

// A backend may round the probabilities.
!q = tensor<2x2x70x16xbf16>
!g = tensor<2x2x70x16xf32>
!s = tensor<2x2x70x70xf32>
func.func @attention(%q: !q, %k: !q, %v: !q, %d: !q, %bias: !s) attributes {tolerance = 2.0e-2} {
  %0 = neb.attention %q, %k, %v {scale = 0.25, causal} : (!q, !q, !q) -> !g
  %1:4 = neb.attention_grad %d of %q, %k, %v bias %bias {scale = 0.25}
      : (!q, !q, !q, !q, !s) -> (!g, !g, !g, !s)
  return
}
