"""There are two ways into the compiler: `torch.compile`, and nvFuser's `FusionDefinition`. Both produce a `Fusion`."""
