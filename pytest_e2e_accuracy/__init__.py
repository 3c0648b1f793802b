"""Checks that real models compute the right outputs and gradients under torch.compile."""
