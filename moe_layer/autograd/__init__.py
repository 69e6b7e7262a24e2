"""The autograd Functions and the torch.library operators, written once for all back ends."""
