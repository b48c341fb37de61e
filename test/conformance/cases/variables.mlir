!w = tensor<40x24xf32>
neb.variable weight @weight : !w
neb.variable state @moment : !w
neb.variable accumulator @gradient : !w

// The shape of an optimizer: one pass that reads and replaces everything.
func.func @update(%rate: tensor<1x1xf32>) attributes {steps = 1, most_scratch = 0} {
  %w = neb.read @weight : !w
  %m = neb.read @moment : !w
  %g = neb.read @gradient : !w
  %sum = neb.binary add %m, %g : !w
  %wide = neb.broadcast %rate : (tensor<1x1xf32>) -> !w
  %change = neb.binary mul %sum, %wide : !w
  %next = neb.binary sub %w, %change : !w
  %zero = neb.constant dense<0.0> : !w
  neb.write %sum to @moment : !w
  neb.write %next to @weight : !w
  neb.write %zero to @gradient : !w
  return
}

func.func @swap() {
  %w = neb.read @weight {keep} : !w
  %m = neb.read @moment : !w
  neb.write %w to @moment : !w
  neb.write %m to @weight : !w
  return
}

func.func @write_own_transpose() {
  %w = neb.read @weight : !w
  %t = neb.transpose %w {permutation = array<i64: 1, 0>} : (!w) -> tensor<24x40xf32>
  %mixed = neb.reshape %t : (tensor<24x40xf32>) -> !w
  neb.write %mixed to @weight : !w
  return
}

func.func @accumulate_product(%x: tensor<30x24xf32>, %g: tensor<30x40xf32>)
    attributes {steps = 1, most_scratch = 0} {
  %t = neb.matmul %x, %g {transpose_lhs} : (tensor<30x24xf32>, tensor<30x40xf32>) -> tensor<24x40xf32>
  %dw = neb.transpose %t {permutation = array<i64: 1, 0>} : (tensor<24x40xf32>) -> !w
  neb.accumulate %dw to @gradient : !w
  return
}

// A tied embedding: neither term is built as a table of its own.
func.func @accumulate_tied(%x: tensor<30x24xf32>, %g: tensor<30x40xf32>,
                           %ids: tensor<30xi64> {draw.range = array<f64: 0.0, 39.0>})
    attributes {most_scratch = 256} {
  %head = neb.matmul %g, %x {transpose_lhs} : (tensor<30x40xf32>, tensor<30x24xf32>) -> !w
  %zero = neb.constant dense<0.0> : !w
  %rows = neb.scatter add %zero, %ids, %x {axis = 0} : (!w, tensor<30xi64>, tensor<30x24xf32>) -> !w
  %both = neb.binary add %head, %rows : !w
  neb.accumulate %both to @gradient : !w
  return
}

func.func @accumulate_what_was_read(%square: tensor<24x24xf32>) {
  %g = neb.read @gradient : !w
  %product = neb.matmul %g, %square : (!w, tensor<24x24xf32>) -> !w
  neb.accumulate %product to @gradient : !w
  neb.accumulate %g to @gradient : !w
  return
}
