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
