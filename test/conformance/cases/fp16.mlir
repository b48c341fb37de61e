// A layer's pieces, with tolerances for devices that compute in fp16.
!x = tensor<2x12x48xf32>
!vector = tensor<48xf32>
!matrix = tensor<48x48xf32>
neb.variable weight @weight : !matrix

func.func @feed_forward(%x: !x {draw.range = array<f64: -0.25, 0.25>}, %scale: !vector,
                        %keys: tensor<2xi32>) attributes {fp16_tolerance = 2.0e-2} {
  %w = neb.read @weight : !matrix
  %product = neb.matmul %x, %w {transpose_rhs} : (!x, !matrix) -> !x
  %active = neb.gelu %product {keep} : !x
  %gated = neb.silu %product : !x
  %kept = neb.dropout %active, %keys {rate = 0.1, stream = 2} : (!x, tensor<2xi32>) -> !x
  %sum = neb.binary add %kept, %x : !x
  %y = neb.layer_norm %sum, %scale, %scale {epsilon = 1.0e-12} : (!x, !vector, !vector) -> !x
  return
}

// Their squares are beyond fp16, above and below.
func.func @norms_of_extremes(%large: !x {draw.range = array<f64: -9000.0, 9000.0>},
                             %small: !x {draw.range = array<f64: -0.002, 0.002>}, %scale: !vector)
    attributes {fp16_tolerance = 1.0e-2} {
  %0 = neb.rms_norm %large, %scale {epsilon = 1.0e-6} : (!x, !vector) -> !x
  %1 = neb.rms_norm %small, %scale {epsilon = 1.0e-8} : (!x, !vector) -> !x
  return
}

// Exporters mask with the least f32, which is minus infinity in fp16.
!heads = tensor<2x3x12x16xf32>
!scores = tensor<2x3x12x12xf32>
func.func @masked_attention(%g: !heads, %q: !heads, %k: !heads, %v: !heads,
                            %seen: tensor<2x1x1x12xi1>, %keys: tensor<2xi32>)
    attributes {fp16_tolerance = 2.0e-2} {
  %open = neb.constant dense<0.0> : tensor<2x1x1x12xf32>
  %shut = neb.constant dense<-3.4028234e38> : tensor<2x1x1x12xf32>
  %mask = neb.select %seen, %open, %shut : tensor<2x1x1x12xf32>
  %bias = neb.broadcast %mask : (tensor<2x1x1x12xf32>) -> !scores
  %causal = neb.attention %q, %k, %v {scale = 0.25, causal} : (!heads, !heads, !heads) -> !heads
  %d:3 = neb.attention_grad %g of %q, %k, %v bias %bias dropout %keys
      {scale = 0.25, rate = 0.1, stream = 5}
      : (!heads, !heads, !heads, !heads, !scores, tensor<2xi32>) -> (!heads, !heads, !heads)
  return
}

// Without loss scaling these would all be zero.
func.func @tiny_gradients(%g: !x {draw.range = array<f64: -1.0e-9, 1.0e-9>})
    attributes {fp16_tolerance = 1.0e-2} {
  %seed = neb.constant {neb.seed} dense<1.0> : !x
  %given = neb.binary mul %g, %seed : !x
  %w = neb.read @weight : !matrix
  %dx = neb.matmul %given, %w : (!x, !matrix) -> !x
  return
}

// The sums are a million times the gradients, so the first scale overflows.
func.func @overflowing_gradients(%g: !x {draw.range = array<f64: 1.0, 2.0>},
                                 %x: !x {draw.range = array<f64: 30000.0, 60000.0>})
    attributes {fp16_tolerance = 1.0e-2} {
  %seed = neb.constant {neb.seed} dense<1.0> : !x
  %given = neb.binary mul %g, %seed : !x
  %dw = neb.matmul %given, %x {transpose_lhs} : (!x, !x) -> tensor<2x48x48xf32>
  return
}
