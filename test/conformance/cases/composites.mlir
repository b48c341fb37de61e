!x = tensor<3x50x200xf32>
!vector = tensor<200xf32>
func.func @residual_norm(%x: !x, %skip: !x, %scale: !vector, %bias: !vector)
    attributes {steps = 1, most_scratch = 0} {
  %sum = neb.binary add %x, %skip {keep} : !x
  %y = neb.layer_norm %sum, %scale, %bias {epsilon = 1.0e-12} : (!x, !vector, !vector) -> !x
  return
}

// A mean far from zero would spoil a variance that was taken in one pass.
func.func @norms_far_from_zero(%x: !x {draw.range = array<f64: 99.0, 101.0>}, %scale: !vector)
    attributes {tolerance = 1.0e-4} {
  %0 = neb.layer_norm %x, %scale, %scale {epsilon = 1.0e-5} : (!x, !vector, !vector) -> !x
  %1 = neb.rms_norm %x, %scale {epsilon = 1.0e-6} : (!x, !vector) -> !x
  return
}

func.func @activations(%x: !x {draw.range = array<f64: -12.0, 12.0>})
    attributes {steps = 1, tolerance = 2.0e-6} {
  %0 = neb.gelu %x : !x
  %1 = neb.gelu %x {approximate} : !x
  %2 = neb.silu %x : !x
  return
}

func.func @softmax(%x: !x {draw.range = array<f64: -50.0, 50.0>}, %one: tensor<4x1xf32>) {
  %0 = neb.softmax %x : !x
  %1 = neb.softmax %one : tensor<4x1xf32>
  %shut = neb.constant dense<0xFF800000> : tensor<2x19xf32>
  %2 = neb.softmax %shut : tensor<2x19xf32>
  return
}

// Only a key for each row is stored, never the mask.
func.func @dropout(%x: !x, %vector: tensor<3xf32>, %keys: tensor<3xi32>)
    attributes {most_scratch = 2048} {
  %0 = neb.dropout %x, %keys {rate = 0.1, stream = 3} : (!x, tensor<3xi32>) -> !x
  %1 = neb.dropout %vector, %keys {rate = 0.6, stream = 4} : (tensor<3xf32>, tensor<3xi32>) -> tensor<3xf32>
  return
}

func.func @cross_entropy(%x: !x, %labels: tensor<3x50xi64> {draw.range = array<f64: -40.0, 199.0>})
    attributes {most_scratch = 2048} {
  %loss = neb.cross_entropy %x, %labels : (!x, tensor<3x50xi64>) -> tensor<3x50xf32>
  return
}

func.func @argmax(%x: !x, %ties: tensor<20x21xi32> {draw.range = array<f64: 0.0, 3.0>}) {
  %0 = neb.argmax %x {axis = 2} : (!x) -> tensor<3x50x1xi64>
  %1 = neb.argmax %x {axis = 0} : (!x) -> tensor<1x50x200xi64>
  %2 = neb.argmax %ties {axis = 0} : (tensor<20x21xi32>) -> tensor<1x21xi64>
  return
}

// The shape of a norm's gradient: dependent row sums and two column sums in one kernel.
!row = tensor<3x50x1xf32>
!column = tensor<1x1x200xf32>
func.func @row_and_column_sums(%x: !x, %g: !x) attributes {steps = 1, most_scratch = 0} {
  %product = neb.binary mul %x, %g : !x
  %dot = neb.reduce sum %product {axes = array<i64: 2>} : (!x) -> !row
  %bounded = neb.unary tanh %dot {keep} : !row
  %wide = neb.broadcast %bounded : (!row) -> !x
  %rest = neb.binary sub %g, %wide : !x
  %largest = neb.reduce max %rest {axes = array<i64: 2>} : (!x) -> !row
  %again = neb.broadcast %largest : (!row) -> !x
  %dx = neb.binary div %rest, %again : !x
  %dscale = neb.reduce sum %product {axes = array<i64: 0, 1>} : (!x) -> !column
  %dbias = neb.reduce sum %g {axes = array<i64: 0, 1>} : (!x) -> !column
  return
}

!turned = tensor<2x9x3x20xf32>
func.func @rotary_both_ways(%x: !turned, %g: !turned, %c: tensor<1x9x1x20xf32>,
                            %s: tensor<1x9x1x20xf32>) attributes {most_scratch = 0} {
  %cos = neb.broadcast %c : (tensor<1x9x1x20xf32>) -> !turned
  %sin = neb.broadcast %s : (tensor<1x9x1x20xf32>) -> !turned
  %y = neb.rotary %x, %cos, %sin : !turned
  %dx = neb.rotary %g, %cos, %sin {transposed} : !turned
  return
}

func.func @rotary_of_computed_pairs(%x: tensor<5x2xf32>, %t: tensor<5x2xf32>) {
  %square = neb.binary mul %x, %x : tensor<5x2xf32>
  %y = neb.rotary %square, %t, %x : tensor<5x2xf32>
  %z = neb.rotary %y, %x, %t {transposed} : tensor<5x2xf32>
  return
}

// Rows too long for a GPU's registers, so that the sum of powers is rescaled as it goes.
!wide = tensor<3x9001xf32>
func.func @capped_loss_and_its_softmax(%x: !wide {draw.range = array<f64: -3.0, 3.0>},
                                       %labels: tensor<3xi64> {draw.range = array<f64: 0.0, 9000.0>})
    attributes {most_passes = 2, most_scratch = 256} {
  %cap = neb.constant dense<30.0> : !wide
  %tanh = neb.unary tanh %x : !wide
  %logits = neb.binary mul %tanh, %cap : !wide
  %loss = neb.cross_entropy %logits, %labels : (!wide, tensor<3xi64>) -> tensor<3xf32>
  %softmax = neb.softmax %logits : !wide
  return
}

func.func @long_rows_that_are_masked(%x: !wide, %seen: tensor<3x1xi1>, %some: tensor<3x9001xi1>) {
  %blocked = neb.constant dense<0xFF800000> : !wide
  %rows = neb.broadcast %seen : (tensor<3x1xi1>) -> tensor<3x9001xi1>
  %both = neb.binary and %rows, %some : tensor<3x9001xi1>
  %scores = neb.select %both, %x, %blocked : !wide
  %softmax = neb.softmax %scores : !wide
  return
}
