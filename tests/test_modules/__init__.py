"""The nn.Modules: the layer, the router, the experts and replay."""
