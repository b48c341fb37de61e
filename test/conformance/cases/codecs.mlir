!x = tensor<2x9x70xf32>
func.func @narrow(%x: !x {draw.special}) attributes {steps = 1, tolerance = 0.0} {
  %0 = neb.narrow %x : (!x) -> tensor<2x9x70xf16>
  %1 = neb.narrow %x : (!x) -> tensor<2x9x70xbf16>
  return
}

!blocks = tensor<2x9x3x64xf32>
!codes = tensor<2x9x3x64xi8>
!scales = tensor<2x9x3x1xbf16>
!keys = tensor<2xi32>
func.func @rotate(%x: !blocks, %narrow: tensor<5x8xf32>) {
  %0 = neb.rotate %x : !blocks
  %1 = neb.rotate %x {inverse} : !blocks
  %2 = neb.rotate %narrow : tensor<5x8xf32>
  return
}

func.func @int8(%x: !blocks) attributes {tolerance = 0.0} {
  %step = neb.constant dense<0.008392157> : tensor<f32>
  %codes, %scales = neb.quantize %x, %step {keep} : (!blocks, tensor<f32>) -> (!codes, !scales)
  %y = neb.dequantize %codes, %scales : (!codes, !scales) -> !blocks
  return
}

func.func @int4_stochastic(%x: !blocks, %keys: !keys) attributes {tolerance = 0.0} {
  %step = neb.constant dense<0.14266667> : tensor<f32>
  %codes, %scales = neb.quantize %x, %step, %keys {stream = 7 : i32}
      : (!blocks, tensor<f32>, !keys) -> (!codes, !scales)
  return
}

func.func @dequantize_stochastic(%codes: !codes, %scales: !scales, %keys: !keys) {
  %y = neb.dequantize %codes, %scales, %keys {stream = 7 : i32} : (!codes, !scales, !keys) -> !blocks
  return
}

!largest = tensor<2x9x14xf32>
!kept = tensor<2x9x70xi1>
func.func @top_k(%x: !x) attributes {tolerance = 0.0} {
  %values, %kept = neb.top_k %x {keep} : (!x) -> (!largest, !kept)
  %y = neb.spread %values, %kept : (!largest, !kept) -> !x
  return
}

// Rounding makes ties, and leaves some tokens fewer values than may be kept.
func.func @top_k_of_ties(%x: !x {draw.range = array<f64: -0.6, 0.6>}) attributes {tolerance = 0.0} {
  %few = neb.unary round %x : !x
  %values, %kept = neb.top_k %few : (!x) -> (!largest, !kept)
  return
}

// The signs of singular vectors are free, so the cases compare values and magnitudes.
!left = tensor<2x9x4xf32>
!values = tensor<2x4xf32>
!right = tensor<2x4x70xf32>
func.func @svd_wide_and_tall(%x: !x) {
  %u, %s, %v = neb.svd %x : (!x) -> (!left, !values, !right)
  %0 = neb.unary abs %u : !left
  %1 = neb.unary abs %v : !right
  %t = neb.transpose %x {permutation = array<i64: 0, 2, 1>} : (!x) -> tensor<2x70x9xf32>
  %tall:3 = neb.svd %t : (tensor<2x70x9xf32>) -> (tensor<2x70x4xf32>, !values, tensor<2x4x9xf32>)
  %2 = neb.unary abs %tall#0 : tensor<2x70x4xf32>
  %3 = neb.unary abs %tall#2 : tensor<2x4x9xf32>
  return
}

// The first matrix is zero and the second has rank one.
func.func @svd_of_low_rank(%a: tensor<1x9x1xf32>, %b: tensor<1x1x70xf32>)
    attributes {tolerance = 1.0e-6} {
  %outer = neb.matmul %a, %b : (tensor<1x9x1xf32>, tensor<1x1x70xf32>) -> tensor<1x9x70xf32>
  %x = neb.pad %outer {starts = array<i64: 1, 0, 0>, steps = array<i64: 1, 1, 1>}
      : (tensor<1x9x70xf32>) -> !x
  %u, %s, %v = neb.svd %x : (!x) -> (!left, !values, !right)
  %row = neb.reshape %s : (!values) -> tensor<2x1x4xf32>
  %wide = neb.broadcast %row : (tensor<2x1x4xf32>) -> !left
  %scaled = neb.binary mul %u, %wide : !left
  %product = neb.matmul %scaled, %v : (!left, !right) -> !x
  return
}
