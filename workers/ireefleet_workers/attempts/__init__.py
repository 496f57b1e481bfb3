"""What a step works with: its folder, its artifacts, its toolchain and its tensors."""
