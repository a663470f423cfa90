"""Forward mode, torch.func and second derivatives: their operators, their autograd and their batching."""
