// Frozen weights in fewer bits than their products take. No case may hold a widened copy.
!w = tensor<70x96xf32>
!x = tensor<2x9x96xf32>
!y = tensor<2x9x70xf32>
neb.variable frozen @int8 storage int8 : tensor<70x102xi8>
neb.variable frozen @int4 storage int4 : tensor<70x54xi8>
neb.variable frozen @bf16 storage as_filed {file_type = bf16} : tensor<70x96xbf16>
neb.variable frozen @f16 storage as_filed {file_type = f16} : tensor<70x96xf16>

func.func @int8_both_ways(%x: !x, %g: !y) attributes {steps = 2, most_scratch = 0} {
  %held = neb.read @int8 : tensor<70x102xi8>
  %w = neb.unpack %held {bits = 8 : i32} : (tensor<70x102xi8>) -> !w
  %y = neb.matmul %x, %w {transpose_rhs} : (!x, !w) -> !y
  %dx = neb.matmul %g, %w : (!y, !w) -> !x
  return
}

func.func @int4_both_ways(%x: !x, %g: !y) attributes {steps = 2, most_scratch = 0} {
  %held = neb.read @int4 : tensor<70x54xi8>
  %w = neb.unpack %held {bits = 4 : i32} : (tensor<70x54xi8>) -> !w
  %y = neb.matmul %x, %w {transpose_rhs} : (!x, !w) -> !y
  %dx = neb.matmul %g, %w : (!y, !w) -> !x
  return
}

func.func @halves(%x: !x, %g: !y) attributes {steps = 2, most_scratch = 0} {
  %b = neb.read @bf16 : tensor<70x96xbf16>
  %h = neb.read @f16 : tensor<70x96xf16>
  %0 = neb.convert %b : (tensor<70x96xbf16>) -> !w
  %1 = neb.convert %h : (tensor<70x96xf16>) -> !w
  %y = neb.matmul %x, %0 {transpose_rhs} : (!x, !w) -> !y
  %dx = neb.matmul %g, %1 : (!y, !w) -> !x
  return
}

func.func @int4_beside_bf16(%x: tensor<18x96xbf16>) attributes {steps = 1, most_scratch = 0} {
  %held = neb.read @int4 : tensor<70x54xi8>
  %w = neb.unpack %held {bits = 4 : i32} : (tensor<70x54xi8>) -> tensor<70x96xbf16>
  %y = neb.matmul %x, %w {transpose_rhs} : (tensor<18x96xbf16>, tensor<70x96xbf16>) -> tensor<18x70xf32>
  return
}

func.func @lookups(%ids: tensor<5xi64> {draw.range = array<f64: 0.0, 69.0>})
    attributes {tolerance = 0.0} {
  %8 = neb.read @int8 : tensor<70x102xi8>
  %4 = neb.read @int4 : tensor<70x54xi8>
  %a = neb.gather %8, %ids {axis = 0} : (tensor<70x102xi8>, tensor<5xi64>) -> tensor<5x102xi8>
  %b = neb.gather %4, %ids {axis = 0} : (tensor<70x54xi8>, tensor<5xi64>) -> tensor<5x54xi8>
  %0 = neb.unpack %a {bits = 8 : i32} : (tensor<5x102xi8>) -> tensor<5x96xf32>
  %1 = neb.unpack %b {bits = 4 : i32} : (tensor<5x54xi8>) -> tensor<5x96xf32>
  return
}

func.func @in_integers(%x: !x {draw.range = array<f64: -0.15, 0.15>},
                       %g: !y {draw.range = array<f64: -0.15, 0.15>})
    attributes {steps = 2, most_scratch = 0, tolerance = 5.0e-3} {
  %8 = neb.read @int8 : tensor<70x102xi8>
  %4 = neb.read @int4 : tensor<70x54xi8>
  %v = neb.unpack %8 {bits = 8 : i32} : (tensor<70x102xi8>) -> !w
  %w = neb.unpack %4 {bits = 4 : i32} : (tensor<70x54xi8>) -> !w
  %y = neb.matmul %x, %v {transpose_rhs, neb.in_integers} : (!x, !w) -> !y
  %dx = neb.matmul %g, %w {neb.in_integers} : (!y, !w) -> !x
  return
}

// Two adapted projections of one tensor: a step for both first factors, and one for all the rest.
!a = tensor<4x96xf32>
!b = tensor<70x4xf32>
!narrow = tensor<2x9x4xf32>
neb.variable frozen @other storage int4 : tensor<70x54xi8>
func.func @lora_joined(%x: !x, %a0: !a, %b0: !b, %a1: !a, %b1: !b) attributes {steps = 2} {
  %held0 = neb.read @int4 : tensor<70x54xi8>
  %held1 = neb.read @other : tensor<70x54xi8>
  %w0 = neb.unpack %held0 {bits = 4 : i32} : (tensor<70x54xi8>) -> !w
  %w1 = neb.unpack %held1 {bits = 4 : i32} : (tensor<70x54xi8>) -> !w
  %base0 = neb.matmul %x, %w0 {transpose_rhs} : (!x, !w) -> !y
  %down0 = neb.matmul %x, %a0 {transpose_rhs} : (!x, !a) -> !narrow
  %up0 = neb.matmul %down0, %b0 {transpose_rhs} : (!narrow, !b) -> !y
  %y0 = neb.binary add %base0, %up0 : !y
  %base1 = neb.matmul %x, %w1 {transpose_rhs} : (!x, !w) -> !y
  %down1 = neb.matmul %x, %a1 {transpose_rhs} : (!x, !a) -> !narrow
  %up1 = neb.matmul %down1, %b1 {transpose_rhs} : (!narrow, !b) -> !y
  %y1 = neb.binary add %base1, %up1 : !y
  return
}

func.func @lora_gradients_summed(%g0: !y, %t0: !narrow, %a0: !a, %g1: !y, %t1: !narrow, %a1: !a)
    attributes {steps = 2, most_scratch = 0} {
  %held = neb.read @bf16 : tensor<70x96xbf16>
  %w = neb.convert %held : (tensor<70x96xbf16>) -> !w
  %0 = neb.matmul %t0, %a0 : (!narrow, !a) -> !x
  %1 = neb.matmul %g0, %w : (!y, !w) -> !x
  %2 = neb.matmul %t1, %a1 : (!narrow, !a) -> !x
  %3 = neb.matmul %g1, %w : (!y, !w) -> !x
  %4 = neb.binary add %0, %1 : !x
  %5 = neb.binary add %4, %2 : !x
  %6 = neb.binary add %5, %3 : !x
  return
}
