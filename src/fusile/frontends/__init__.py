"""The two ways into the compiler: `torch.compile`, and nvFuser's `FusionDefinition`."""
