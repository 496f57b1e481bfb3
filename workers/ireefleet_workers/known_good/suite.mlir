func.func @multiply_add(%x: tensor<32x32xf32>, %y: tensor<32x32xf32>) -> tensor<32x32xf32> {
  %0 = stablehlo.multiply %x, %y : tensor<32x32xf32>
  %1 = stablehlo.add %0, %x : tensor<32x32xf32>
  return %1 : tensor<32x32xf32>
}

func.func @matmul(%x: tensor<32x32xf32>, %y: tensor<32x32xf32>) -> tensor<32x32xf32> {
  %0 = stablehlo.dot %x, %y : (tensor<32x32xf32>, tensor<32x32xf32>) -> tensor<32x32xf32>
  return %0 : tensor<32x32xf32>
}

// Short rows need no loop. For longer ones, IREE may write SPIR-V that adds into its output in a loop,
// which NVIDIA's Vulkan driver gets wrong on a sound GPU.
func.func @row_sums(%x: tensor<256x4xi32>) -> tensor<256xi32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<256x4xi32>, tensor<i32>) -> tensor<256xi32>
  return %0 : tensor<256xi32>
}
