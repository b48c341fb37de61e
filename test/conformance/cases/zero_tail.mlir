// The hint changes no result, whether some, all or none of the last rows are zeros.
!x = tensor<70x33xf32>
!h = tensor<70x33xbf16>
!w = tensor<33x40xf32>
!g = tensor<70x40xf32>
func.func @some(%live: tensor<17x33xf32>, %w: !w, %g: !g) {
  %x = neb.pad %live {starts = array<i64: 0, 0>, steps = array<i64: 1, 1>}
      : (tensor<17x33xf32>) -> !x
  %negative = neb.unary neg %x : !x
  %y = neb.matmul %negative, %w {neb.zero_tail} : (!x, !w) -> !g
  %dw = neb.matmul %x, %g {neb.zero_tail, transpose_lhs} : (!x, !g) -> !w
  %half = neb.convert %x : (!x) -> !h
  %gram = neb.matmul %half, %half {neb.zero_tail, transpose_lhs} : (!h, !h) -> tensor<33x33xf32>
  return
}

func.func @all_and_none(%x: !x, %w: !w, %g: !g) {
  %zeros = neb.binary sub %x, %x : !x
  %0 = neb.matmul %zeros, %w {neb.zero_tail} : (!x, !w) -> !g
  %1 = neb.matmul %zeros, %g {neb.zero_tail, transpose_lhs} : (!x, !g) -> !w
  %2 = neb.matmul %x, %w {neb.zero_tail} : (!x, !w) -> !g
  return
}

// One element of the last row is not zero, and a sum builds up in the first product's memory.
func.func @corner(%one: tensor<1x1xf32>, %x: !x, %w: !w, %live: tensor<2x33xf32>) {
  %corner = neb.pad %one {starts = array<i64: 69, 32>, steps = array<i64: 1, 1>}
      : (tensor<1x1xf32>) -> !x
  %0 = neb.matmul %corner, %w {neb.zero_tail} : (!x, !w) -> !g
  %top = neb.pad %live {starts = array<i64: 0, 0>, steps = array<i64: 1, 1>}
      : (tensor<2x33xf32>) -> !x
  %1 = neb.matmul %x, %w : (!x, !w) -> !g
  %2 = neb.matmul %top, %w {neb.zero_tail} : (!x, !w) -> !g
  %3 = neb.binary add %1, %2 : !g
  return
}
