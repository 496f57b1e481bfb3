// IREE 3.14 cannot compile one of these operations for a CPU.
func.func @main(%x: tensor<4xf64>) -> tensor<4xf64> {
  %twice = arith.addf %x, %x : tensor<4xf64>
  %wave = math.sin %twice : tensor<4xf64>
  %scaled = arith.mulf %wave, %x : tensor<4xf64>
  return %scaled : tensor<4xf64>
}
