"""What it takes to run any `nn.Module` as a pure function."""
