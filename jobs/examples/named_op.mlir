// IREE 3.11 knows linalg.exp, and 3.14 does not.
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %empty = tensor.empty() : tensor<2xf32>
  %0 = linalg.exp ins(%x : tensor<2xf32>) outs(%empty : tensor<2xf32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
