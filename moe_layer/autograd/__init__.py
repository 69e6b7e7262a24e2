"""Every torch.autograd.Function, written once for all back ends. Internal."""
