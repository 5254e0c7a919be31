"""What watches and checks calls: `record`, `profile`, the float64 reference and the error bound."""
