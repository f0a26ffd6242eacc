"""Networks that map images to a feature map [n, d, h, w]: a tiny built-in ResNet, or any timm model."""
