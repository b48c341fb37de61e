!rows = tensor<37x64xf32>
!out = tensor<37x20xf32>
!experts = tensor<5x64x20xf32>
!flipped = tensor<5x20x64xf32>
!choices = tensor<37xi32>
neb.variable accumulator @sum : !experts
neb.variable frozen @bf16 storage as_filed {file_type = bf16} : tensor<5x20x64xbf16>
neb.variable frozen @int4 storage int4 : tensor<5x20x36xi8>

func.func @routed(%x: !rows, %g: !out, %w: !experts, %t: !flipped,
                  %c: !choices {draw.range = array<f64: 0.0, 4.0>}) {
  %y = neb.routed_matmul %x, %w, %c : (!rows, !experts, !choices) -> !out
  %z = neb.routed_matmul %x, %t, %c {transpose_rhs} : (!rows, !flipped, !choices) -> !out
  %dw = neb.routed_outer %x, %g, %c : (!rows, !out, !choices) -> !experts
  return
}

// One expert takes all rows, and the others none.
func.func @crowded(%x: !rows, %g: !out, %w: !experts, %c: !choices {draw.range = array<f64: 3.0, 3.0>}) {
  %y = neb.routed_matmul %x, %w, %c : (!rows, !experts, !choices) -> !out
  %dw = neb.routed_outer %x, %g, %c : (!rows, !out, !choices) -> !experts
  return
}

func.func @accumulated(%x: !rows, %g: !out, %c: !choices {draw.range = array<f64: 0.0, 4.0>}) {
  %dw = neb.routed_outer %x, %g, %c : (!rows, !out, !choices) -> !experts
  neb.accumulate %dw to @sum : !experts
  return
}

func.func @held(%x: !rows, %g: !out, %c: !choices {draw.range = array<f64: 0.0, 4.0>}) {
  %b = neb.read @bf16 : tensor<5x20x64xbf16>
  %q = neb.read @int4 : tensor<5x20x36xi8>
  %0 = neb.convert %b : (tensor<5x20x64xbf16>) -> !flipped
  %1 = neb.unpack %q {bits = 4 : i32} : (tensor<5x20x36xi8>) -> !flipped
  %y = neb.routed_matmul %x, %0, %c {transpose_rhs} : (!rows, !flipped, !choices) -> !out
  %z = neb.routed_matmul %x, %1, %c {transpose_rhs} : (!rows, !flipped, !choices) -> !out
  %dx = neb.routed_matmul %g, %1, %c : (!out, !flipped, !choices) -> !rows
  return
}
