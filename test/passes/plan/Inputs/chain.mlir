// Four square layers and a narrow head.
!x = tensor<64x512xf32>
!w = tensor<512x512xf32>
neb.loss mse
neb.variable weight @layer.0 : !w
neb.variable weight @layer.1 : !w
neb.variable weight @layer.2 : !w
neb.variable weight @layer.3 : !w
neb.variable weight @head : tensor<512x1xf32>
neb.variable weight @bias : tensor<1x1xf32>
neb.graph forward @g attributes {rows = 64} {
  %x0 = neb.input data "x" : !x
  %labels = neb.input data "labels" : tensor<64xf32>
  %w0 = neb.read @layer.0 : !w
  %x1 = neb.matmul %x0, %w0 : (!x, !w) -> !x
  %w1 = neb.read @layer.1 : !w
  %x2 = neb.matmul %x1, %w1 : (!x, !w) -> !x
  %w2 = neb.read @layer.2 : !w
  %x3 = neb.matmul %x2, %w2 : (!x, !w) -> !x
  %w3 = neb.read @layer.3 : !w
  %x4 = neb.matmul %x3, %w3 : (!x, !w) -> !x
  %head = neb.read @head : tensor<512x1xf32>
  %y = neb.matmul %x4, %head : (!x, tensor<512x1xf32>) -> tensor<64x1xf32>
  %bias = neb.read @bias : tensor<1x1xf32>
  %wide = neb.broadcast %bias : (tensor<1x1xf32>) -> tensor<64x1xf32>
  %z = neb.binary add %y, %wide : tensor<64x1xf32>
  neb.output "y" %z : tensor<64x1xf32>
}
