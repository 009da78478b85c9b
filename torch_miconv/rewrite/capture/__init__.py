"""From a module's forward to a torch.fx graph, with guards."""
