"""The parts of `adaptrain.torch.elastic`."""
