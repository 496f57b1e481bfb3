func.func @main(%a: tensor<256x32xf32>, %b: tensor<32x32xf32>) -> tensor<256x32xf32> {
  %0 = stablehlo.dot %a, %b : (tensor<256x32xf32>, tensor<32x32xf32>) -> tensor<256x32xf32>
  return %0 : tensor<256x32xf32>
}
