// `add` changes its second input in place. `negate` gives an output of a size that only its call settles.
func.func @add(%x: !torch.vtensor<[2],f32>, %sum: !torch.tensor<[2],f32>) -> !torch.vtensor<[2],f32> {
  %one = torch.constant.int 1
  %old = torch.copy.to_vtensor %sum : !torch.vtensor<[2],f32>
  %new = torch.aten.add.Tensor %old, %x, %one : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.int -> !torch.vtensor<[2],f32>
  torch.overwrite.tensor.contents %new overwrites %sum : !torch.vtensor<[2],f32>, !torch.tensor<[2],f32>
  %square = torch.aten.mul.Tensor %new, %new : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  return %square : !torch.vtensor<[2],f32>
}

func.func @negate(%x: !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32> {
  %negated = torch.aten.neg %x : !torch.vtensor<[?],f32> -> !torch.vtensor<[?],f32>
  return %negated : !torch.vtensor<[?],f32>
}
