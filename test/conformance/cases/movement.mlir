!table = tensor<11x20xf32>
func.func @embedding(%table: !table, %ids: tensor<3x5xi64> {draw.range = array<f64: -15.0, 15.0>},
                     %one: tensor<i32> {draw.range = array<f64: 0.0, 10.0>}) {
  %rows = neb.gather %table, %ids {axis = 0} : (!table, tensor<3x5xi64>) -> tensor<3x5x20xf32>
  %columns = neb.gather %table, %ids {axis = 1} : (!table, tensor<3x5xi64>) -> tensor<11x3x5xf32>
  %row = neb.gather %table, %one {axis = 0} : (!table, tensor<i32>) -> tensor<20xf32>
  return
}

!half = tensor<2x7x16xf32>
!whole = tensor<2x7x32xf32>
func.func @rotary(%x: !whole, %sine: !whole) attributes {steps = 2} {
  %low = neb.slice %x {starts = array<i64: 0, 0, 0>, steps = array<i64: 1, 1, 1>} : (!whole) -> !half
  %high = neb.slice %x {starts = array<i64: 0, 0, 16>, steps = array<i64: 1, 1, 1>} : (!whole) -> !half
  %negated = neb.unary neg %high : !half
  %turned = neb.concat %negated, %low {axis = 2} : (!half, !half) -> !whole
  %product = neb.binary mul %turned, %sine : !whole
  %y = neb.binary add %product, %x : !whole
  return
}

func.func @strided(%x: !table) {
  %0 = neb.slice %x {starts = array<i64: 1, 2>, steps = array<i64: 3, 5>} : (!table) -> tensor<4x4xf32>
  %1 = neb.pad %x {starts = array<i64: 1, 2>, steps = array<i64: 2, 3>} : (!table) -> tensor<22x64xf32>
  return
}

func.func @constants_and_iotas() {
  %flags = neb.constant dense<[true, false, false, true, true, false, true, false, true]> : tensor<9xi1>
  %halves = neb.constant dense<[1.5, -2.0]> : tensor<2xf16>
  %same = neb.constant dense<-3.25> : tensor<3x17xbf16>
  %scalar = neb.constant dense<-5000000000> : tensor<i64>
  %0 = neb.iota {axis = 0} : tensor<3x17xf32>
  %1 = neb.iota {axis = 1} : tensor<2x300xi8>
  %2 = neb.iota {axis = 1} : tensor<2x5x3xi64>
  %3 = neb.reshape %2 : (tensor<2x5x3xi64>) -> tensor<30xi64>
  return
}

func.func @scalars(%a: tensor<f32>, %b: tensor<f32> {draw.range = array<f64: 1.0, 2.0>})
    attributes {steps = 1} {
  %0 = neb.binary pow %b, %a : tensor<f32>
  %1 = neb.unary exp %0 : tensor<f32>
  return
}

func.func @small_powers(%x: !table) {
  %two = neb.constant dense<2.0> : !table
  %three = neb.constant dense<3.0> : !table
  %0 = neb.binary pow %x, %two : !table
  %1 = neb.binary pow %x, %three : !table
  return
}

!cube = tensor<12x10x19xf32>
func.func @reductions(%x: !cube, %near_one: !cube {draw.range = array<f64: 0.9, 1.1>},
                      %edges: tensor<50x3xf32> {draw.special}) {
  %0 = neb.reduce sum %x {axes = array<i64: 0>} : (!cube) -> tensor<1x10x19xf32>
  %1 = neb.reduce sum %x {axes = array<i64: 1>} : (!cube) -> tensor<12x1x19xf32>
  %2 = neb.reduce sum %near_one {axes = array<i64: 0, 1, 2>} : (!cube) -> tensor<1x1x1xf32>
  %3 = neb.reduce prod %near_one {axes = array<i64: 0, 2>} : (!cube) -> tensor<1x10x1xf32>
  %4 = neb.reduce max %edges {axes = array<i64: 1>} : (tensor<50x3xf32>) -> tensor<50x1xf32>
  %5 = neb.reduce min %edges {axes = array<i64: 1>} : (tensor<50x3xf32>) -> tensor<50x1xf32>
  return
}

func.func @running_sums(%x: !cube, %n: tensor<4x9xi64>) {
  %0 = neb.cumsum %x {axis = 1} : !cube
  %1 = neb.cumsum %x {axis = 2, reverse} : !cube
  %2 = neb.cumsum %n {axis = 1} : tensor<4x9xi64>
  return
}

!none = tensor<0x20xf32>
func.func @no_elements(%none: !none, %x: !table) {
  %0 = neb.unary exp %none : !none
  %1 = neb.concat %none, %x {axis = 0} : (!none, !table) -> !table
  %2 = neb.reduce sum %none {axes = array<i64: 0>} : (!none) -> tensor<1x20xf32>
  %3 = neb.matmul %none, %none {transpose_lhs} : (!none, !none) -> tensor<20x20xf32>
  return
}
