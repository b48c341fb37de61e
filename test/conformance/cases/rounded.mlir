// Results that are only kept in bf16. One step of that type is 0.8% of a value.
!x = tensor<20x48xbf16>
!w = tensor<40x48xbf16>
!y = tensor<20x40xf32>
func.func @sum_of_products(%x: !x, %w: !w, %l: tensor<20x8xbf16>, %b: tensor<40x8xbf16>)
    attributes {tolerance = 2.0e-2} {
  %low = neb.matmul %l, %b {transpose_rhs} : (tensor<20x8xbf16>, tensor<40x8xbf16>) -> !y
  %base = neb.matmul %x, %w {transpose_rhs} : (!x, !w) -> !y
  %sum = neb.binary add %low, %base : !y
  %0 = neb.convert %sum : (!y) -> tensor<20x40xbf16>
  return
}

// A head over a number of classes that no vector divides, and both its gradients.
!states = tensor<6x16xbf16>
!head = tensor<1027x16xbf16>
!logits = tensor<6x1027xf32>
!rounded = tensor<6x1027xbf16>
func.func @unaligned_vocabulary(%x: !states, %w: !head) attributes {tolerance = 5.0e-2} {
  %0 = neb.matmul %x, %w {transpose_rhs} : (!states, !head) -> !logits
  %1 = neb.convert %0 : (!logits) -> !rounded
  %2 = neb.convert %1 : (!rounded) -> !logits
  %3 = neb.softmax %2 : !logits
  %4 = neb.convert %3 : (!logits) -> !rounded
  %dx = neb.matmul %4, %w : (!rounded, !head) -> tensor<6x16xf32>
  %dw = neb.matmul %4, %x {transpose_lhs} : (!rounded, !states) -> tensor<1027x16xf32>
  return
}

// The form that cuDNN takes.
!q = tensor<2x4x37x16xbf16>
!k = tensor<2x2x37x16xbf16>
!terms = tensor<2x2x4x37xf32>
func.func @grouped_attention(%q: !q, %k: !k, %v: !k, %g: !q) attributes {tolerance = 4.0e-2} {
  %y, %lse = neb.attention %q, %k, %v {scale = 0.25, causal} : (!q, !k, !k) -> (!q, !terms)
  %d:3 = neb.attention_grad %g of %q, %k, %v given %lse output %y {scale = 0.25, causal}
      : (!q, !q, !k, !k, !terms, !q) -> (!q, !k, !k)
  return
}

!bias = tensor<2x4x37x37xf32>
func.func @window_cap_and_bias(%q: !q, %k: !q, %v: !q, %g: !q, %mask: tensor<2x1x1x37xf32>)
    attributes {tolerance = 4.0e-2} {
  %bias = neb.broadcast %mask : (tensor<2x1x1x37xf32>) -> !bias
  %y, %lse = neb.attention %q, %k, %v bias %bias {scale = 0.25, causal, window = 9, cap = 2.0}
      : (!q, !q, !q, !bias) -> (!q, !terms)
  %d:3 = neb.attention_grad %g of %q, %k, %v bias %bias given %lse output %y
      {scale = 0.25, causal, window = 9, cap = 2.0}
      : (!q, !q, !q, !q, !bias, !terms, !q) -> (!q, !q, !q)
  %plain = neb.attention %q, %k, %v {scale = 0.25} : (!q, !q, !q) -> !q
  return
}
